"""Where packed sequences begin, found without reading the device.

`starts` is as in `fa_core.sequence_starts`, but may have one row for the whole batch.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fa_core.backend import OPEN_SIDE, sequence_starts, sequences
from fa_core.integrations.transformers import dense
from fa_core.integrations.transformers.checks import require
from fa_core.integrations.transformers.intervals import Intervals

_UNEQUAL = "fa_core needs cu_seq_lens_k to equal cu_seq_lens_q"
_NOT_RECURRENT = (
    "fa_core cannot honour this attention_mask in linear-attention layers: each token must see "
    "its own sequence from the start and nothing later, in all heads, with no bias or gradient"
)


def find_starts(
    batch: int,
    seq: int,
    position_ids: Tensor | None,
    kwargs: Mapping[str, Any],
    is_real: Tensor | None = None,
) -> Tensor | None:
    """From the most explicit of a model's arguments, or None if none of them marks packing."""
    if seq == 1:
        return None
    if kwargs.get("cu_seq_lens_q") is not None:
        return _from_cu_seqlens(batch, seq, kwargs["cu_seq_lens_q"], kwargs.get("cu_seq_lens_k"))
    seq_idx = kwargs.get("seq_idx")
    if seq_idx is not None and _is_per_token(seq_idx, batch, seq):
        return sequence_starts.of_labels(seq_idx)
    if position_ids is not None and _is_per_token(position_ids, batch, seq):
        starts = _from_positions(position_ids)
        # `generate` gives padding the position 0, and continues from the last token even so.
        return starts if is_real is None else starts.to(is_real.device).logical_and(is_real)
    return None


def starts_of_mask(mask: Tensor, own_key: Tensor) -> Tensor:
    """For a recurrent layer, which can follow a mask only by forgetting everything at once."""
    if dense.needs_gradient(mask):
        raise ValueError(_NOT_RECURRENT)
    keys, is_exact = dense.as_intervals(mask)
    lo, hi, own_key = torch.broadcast_tensors(*keys, own_key)
    starts = sequence_starts.of_labels(lo)
    is_recurrent = (hi <= own_key + 1) & (~starts | (lo == own_key))
    require(is_exact & (is_recurrent | (lo >= hi)), _NOT_RECURRENT, may_wait=True)
    return starts


def own_sequence(starts: Tensor, own_key: Tensor) -> Intervals:
    """The keys of each query's sequence. A row's first and last sequence are open outwards."""
    seq = starts.shape[1]
    numbers = starts.cumsum(1)
    first = torch.searchsorted(numbers, numbers, out_int32=True)
    end = torch.searchsorted(numbers, numbers, out_int32=True, right=True)
    shift = own_key[..., :1]
    return Intervals(
        torch.where(first == 0, 0, first + shift), torch.where(end == seq, OPEN_SIDE, end + shift)
    )


def _is_per_token(tensor: Tensor, batch: int, seq: int) -> bool:
    """Vision towers pass coordinates under the same names."""
    return tensor.ndim == 2 and tensor.shape[1] == seq and tensor.shape[0] in (1, batch)


def _from_positions(position_ids: Tensor) -> Tensor:
    previous, current = position_ids[:, :-1], position_ids[:, 1:]
    # A repeated position is a restart only at the lowest one: after a sequence of one token.
    return pad((current < previous) | (current == position_ids.amin(1, keepdim=True)), (1, 0))


def _from_cu_seqlens(batch: int, seq: int, of_q: Tensor, of_k: Tensor | None) -> Tensor:
    if of_k is not None and of_k is not of_q:
        if of_k.shape != of_q.shape:
            raise ValueError(_UNEQUAL)
        require(of_k == of_q, _UNEQUAL)
    total = batch * seq
    marks = torch.zeros(total + 1, dtype=torch.bool, device=of_q.device)
    marks = marks.index_fill(0, sequences.boundaries(of_q, total), True)
    return pad(marks[:total].view(batch, seq)[:, 1:], (1, 0))
