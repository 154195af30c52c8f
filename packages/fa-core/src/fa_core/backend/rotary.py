"""Rotary embedding of the queries and the new keys of a call on a KV cache."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from fa_core.backend.call import Call


class Rotary(NamedTuple):
    """A sequence's new key `i` has the position `first + i`, clamped to the tables' rows.

    The leading `2 * cos.shape[1]` columns are turned in fp32, and rounded to their own dtype.
    """

    cos: Tensor  # (positions, rotary_dim / 2), with any strides
    sin: Tensor
    # Contiguous int32 (batch,). If None, `first` is the clamped length before the append.
    first_positions: Tensor | None
    interleaved: bool  # pairs are neighbours, or else lie half of rotary_dim apart
    counts_queries: bool  # query `i` has the position of key `i`, or else all have `first`

    def applied_to(self, call: Call) -> Call:
        raise NotImplementedError
