"""Rotary embedding of the queries and the new keys of a call on a KV cache."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fa_core.backend import sequences
from fa_core.backend.call import FP8, Call, capacity, lse_dtype


class Rotary(NamedTuple):
    """A sequence's new key `i` has the position `first + i`, clamped to the tables' rows.

    The leading `2 * cos.shape[1]` columns are turned in fp32, and rounded to their own dtype.
    A plan gets tables that are not empty, and are both fp32 or both of q's dtype.
    """

    cos: Tensor  # (positions, rotary_dim / 2), with any strides
    sin: Tensor
    # Contiguous int32 (batch,). If None, `first` is the clamped length before the append.
    first_positions: Tensor | None
    interleaved: bool  # pairs are neighbours, or else lie half of rotary_dim apart
    counts_queries: bool  # query `i` has the position of key `i`, or else all have `first`

    def applied_to(self, call: Call) -> Call:
        """In PyTorch, without waiting for the device."""
        of_q, of_k = self.positions(call, call.cu_seqlens_q)
        assert call.new_k is not None
        return call._replace(q=self.turned(call.q, of_q), new_k=self.turned(call.new_k, of_k))

    def positions(self, call: Call, cu_seqlens_k: Tensor | None) -> tuple[Tensor, Tensor]:
        """Of the rows of q, and of `new_k` with these boundaries. They are not clamped yet."""
        assert call.cache_seqlens is not None and call.new_k is not None
        first = self.first_positions
        if first is None:
            first = call.cache_seqlens.long().clamp(0, capacity(call))
        return (
            sequences.spread(first, call.q, call.cu_seqlens_q, self.counts_queries),
            sequences.spread(first, call.new_k, cu_seqlens_k, counting=True),
        )

    def turned(self, x: Tensor, positions: Tensor) -> Tensor:
        """`positions` has the shape of the rows of `x`."""
        half, dtype = self.cos.shape[1], lse_dtype(x.dtype)
        positions = positions.clamp(0, self.cos.shape[0] - 1)
        cos, sin = (table[positions].unsqueeze(-2).to(dtype) for table in (self.cos, self.sin))
        axis, pairs = (-1, (half, 2)) if self.interleaved else (-2, (2, half))
        real, imaginary = x[..., : 2 * half].to(dtype).unflatten(-1, pairs).unbind(axis)
        turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
        if x.dtype == FP8:  # which has no infinity to overflow to
            turned = turned.clamp(torch.finfo(FP8).min, torch.finfo(FP8).max)
        result = x.clone()
        result[..., : 2 * half] = turned.flatten(-2)
        return result
