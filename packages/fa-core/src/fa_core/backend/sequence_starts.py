"""Packing that is marked token by token, so that the host does not know how many sequences it has.

`starts` is boolean `(batch, seq)`: true at each token that must forget those before it. It is
false at a row's first token, which may continue a state.
"""

from __future__ import annotations

import torch
from torch import Tensor

__all__ = ["as_cu_seqlens", "of_labels"]


def of_labels(labels: Tensor) -> Tensor:
    """A sequence starts wherever the `(batch, seq)` labels change."""
    return labels != torch.cat([labels[:, :1], labels[:, :-1]], 1)


def as_cu_seqlens(starts: Tensor) -> Tensor:
    """Of the rows laid end to end. Empty sequences fill it up to one for each token."""
    # Not a pad with True: on a GPU, Inductor takes that for the pad with False that made `starts`.
    is_first = torch.arange(starts.shape[1], device=starts.device) == 0
    numbers = (starts | is_first).flatten().cumsum(0)
    wanted = torch.arange(1, numbers.shape[0] + 2, device=starts.device)
    return torch.searchsorted(numbers, wanted, out_int32=True)
