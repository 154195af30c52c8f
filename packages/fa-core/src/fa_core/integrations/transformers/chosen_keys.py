"""The `indices` with which an indexer, as in DeepSeek-V3.2, names the keys of each query.

They become a boolean bias and not `key_indices`. transformers expands the latent keys to all heads
first, and to gather those for each query would take far longer than to read all keys once.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core.backend.checks import INDEX_DTYPES
from fa_core.integrations.transformers.intervals import Intervals

_ROW_ALIGNMENT = 16


def check(indices: Any, q: Tensor, layer: str) -> None:
    is_integer = isinstance(indices, Tensor) and indices.dtype in INDEX_DTYPES
    if not is_integer or indices.shape[:-1] != q.shape[:2] or not indices.shape[-1]:
        given = f"{indices.dtype} {tuple(indices.shape)}" if torch.is_tensor(indices) else indices
        raise ValueError(
            f"fa_core needs the indices of {layer} as integers, {tuple(q.shape[:2])} followed by "
            f"the count of keys, got {given}"
        )


def select(indices: Tensor, seq_k: int, visible: Tensor | None) -> tuple[Intervals, Tensor]:
    """The chosen keys that a boolean 4-D mask leaves: each row's first to last, and as a bias.

    Only the bias itself is as large as the scores. An entry outside the keys, such as -1, is none.
    """
    listed = indices[:, None]
    keys = listed.long().clamp(0, seq_k - 1)
    is_key = keys == listed
    if visible is not None:
        keys = keys.expand(-1, visible.shape[1], -1, -1)
        is_key = is_key & visible.expand(*keys.shape[:3], seq_k).gather(-1, keys)
    columns = torch.where(is_key, keys, seq_k)  # what is no key lands in a spare one
    width = (seq_k // _ROW_ALIGNMENT + 1) * _ROW_ALIGNMENT
    bias = is_key.new_zeros((*keys.shape[:3], width)).scatter_(-1, columns, True)
    ends = torch.where(is_key, keys, -1).amax((1, 3)) + 1
    return Intervals(columns.amin((1, 3)), ends), bias[..., :seq_k]
