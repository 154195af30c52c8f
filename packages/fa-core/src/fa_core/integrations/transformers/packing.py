"""Where packed sequences begin, found without reading the device.

`starts` is boolean `(batch, seq)`, or has one row for the whole batch. It is true at each token
that must forget those before it, and false at a row's first token, which may continue a cache.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fa_core.integrations.transformers import checks, dense
from fa_core.integrations.transformers.intervals import OPEN_SIDE, Intervals

by_positions = True  # `register` sets it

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
        return _changes(seq_idx)
    if not by_positions or position_ids is None:
        return None
    if position_ids.ndim == 3 and position_ids.shape[0] == 4:
        # Of four rows the first counts tokens. The other three are coordinates in time and space.
        position_ids = position_ids[0]
    if not _is_per_token(position_ids, batch, seq):
        return None
    if is_real is None:
        is_real = torch.ones_like(position_ids, dtype=torch.bool)
    marks = torch.broadcast_tensors(position_ids, is_real.to(position_ids.device, torch.bool))
    return (_restarts_op if torch.compiler.is_compiling() else _restarts)(*marks)


def starts_of_mask(mask: Tensor, own_key: Tensor) -> tuple[Tensor, Tensor | None]:
    """For a recurrent layer, which can follow a mask only by forgetting everything at once.

    The second result is that of `checks.faults`.
    """
    if dense.needs_gradient(mask):
        raise ValueError(_NOT_RECURRENT)
    keys, is_exact = dense.as_intervals(mask)
    lo, hi, own_key = torch.broadcast_tensors(*keys, own_key)
    starts = _changes(lo)
    is_recurrent = (hi <= own_key + 1) & (~starts | (lo == own_key))
    return starts, checks.faults(is_exact & (is_recurrent | (lo >= hi)), _NOT_RECURRENT)


def own_sequence(starts: Tensor, own_key: Tensor) -> Intervals:
    """The keys of each query's sequence. A row's first and last sequence are open outwards."""
    seq = starts.shape[1]
    numbers = (_numbered_op if torch.compiler.is_compiling() else _numbered)(starts)
    first = torch.searchsorted(numbers, numbers, out_int32=True)
    end = torch.searchsorted(numbers, numbers, out_int32=True, right=True)
    shift = own_key[..., :1]
    return Intervals(
        torch.where(first == 0, 0, first + shift), torch.where(end == seq, OPEN_SIDE, end + shift)
    )


def _is_per_token(tensor: Tensor, batch: int, seq: int) -> bool:
    """Vision towers pass coordinates under the same names."""
    return tensor.ndim == 2 and tensor.shape[1] == seq and tensor.shape[0] in (1, batch)


def _changes(labels: Tensor) -> Tensor:
    return labels != torch.cat([labels[:, :1], labels[:, :-1]], 1)


def _restarts(positions: Tensor, is_real: Tensor) -> Tensor:
    """Padding aside, each position must follow the last or be the lowest, and some must follow."""
    places = torch.arange(positions.shape[1], device=positions.device)
    last_real = pad(torch.where(is_real, places, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    has_previous = is_real & (last_real >= 0)
    follows = has_previous & (positions == positions.gather(1, last_real.clamp(min=0)) + 1)
    restarts = has_previous & ~follows
    lowest = torch.where(is_real, positions, OPEN_SIDE).amin(1, keepdim=True)
    strays = restarts & (positions != lowest)
    return (restarts & (follows.any(1, keepdim=True) > strays.any(1, keepdim=True))).contiguous()


def _numbered(starts: Tensor) -> Tensor:
    return starts.cumsum(1).contiguous()


# Opaque to the compiler. Given rows of a dynamic length, Inductor splits a running sum over them,
# fuses it with any reduction over the same rows, and then cannot generate that kernel.
_restarts_op = torch.library.custom_op("fa_core::restarts", _restarts, mutates_args=())
_restarts_op.register_fake(lambda positions, is_real: is_real.new_empty(is_real.shape))
_numbered_op = torch.library.custom_op("fa_core::numbered", _numbered, mutates_args=())
_numbered_op.register_fake(lambda starts: starts.new_empty(starts.shape, dtype=torch.int64))


def _from_cu_seqlens(batch: int, seq: int, of_q: Tensor, of_k: Tensor | None) -> Tensor:
    if of_k is not None and of_k is not of_q:
        if of_k.shape != of_q.shape:
            raise ValueError(_UNEQUAL)
        checks.require(of_k == of_q, _UNEQUAL, may_wait=False)
    total = batch * seq
    boundaries = of_q.long().clamp(0, total).cummax(0).values  # as the kernels read bad ones
    marks = torch.zeros(total + 1, dtype=torch.bool, device=of_q.device)
    return pad(marks.index_fill(0, boundaries, True)[:total].view(batch, seq)[:, 1:], (1, 0))
