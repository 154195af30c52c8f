"""Choosing among forwards whose tiles have different shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fa_core.backend import OPEN_SIDE, Call

from ..primitives.sizes import round_up
from .variants import TiledVariant

_FRAGMENT_ROWS = 16  # a tile holds whole fragments of a group's heads


class RatedForward(NamedTuple):
    variant: TiledVariant
    score_time: float  # on long sequences, as a multiple of that of the plan's own forward
    blocks: int = 1  # on a multiprocessor


def fastest(call: Call, forwards: Sequence[RatedForward], multiprocessors: int) -> int:
    """The index of the one that wastes least on a dense call, in padding and in idle blocks."""

    def time(forward: RatedForward) -> float:
        if forward.blocks > 1 and call.sm_margin:  # they would spread over the margin
            return math.inf
        keys = round_up(call.k.shape[1], forward.variant.keys)
        return forward.score_time * keys * _most_rows(call, forward, multiprocessors)

    return forwards.index(min(forwards, key=time))


def tile_count(call: Call, rows: int) -> int:
    """Of a dense call's queries."""
    (batch, queries, heads, _), kv_heads = call.q.shape, call.k.shape[2]
    return batch * kv_heads * -(-(heads // kv_heads) * round_up(queries, _FRAGMENT_ROWS) // rows)


def _most_rows(call: Call, forward: RatedForward, multiprocessors: int) -> float:
    """Of any multiprocessor, counted as rows that see every key."""
    rows = forward.variant.rows
    tiles = tile_count(call, rows) / multiprocessors
    is_causal = call.window_right < OPEN_SIDE <= call.window_left
    if is_causal and 2 * call.q.shape[1] > call.k.shape[1]:  # short tiles fill the long ones' gaps
        return rows * max(tiles / 2, min(tiles, forward.blocks), 1)
    return rows * math.ceil(tiles)
