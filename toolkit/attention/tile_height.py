"""Choosing among forwards whose tiles have different numbers of rows."""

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
    row_time: float  # on long sequences, as a multiple of that of the plan's own forward


def fastest(call: Call, forwards: Sequence[RatedForward], blocks: int) -> int:
    """The index of the one that wastes least on a dense call, in padding and in idle blocks."""
    times = [x.row_time * _rows_of_busiest_block(call, x.variant.rows, blocks) for x in forwards]
    return times.index(min(times))


def tile_count(call: Call, rows: int) -> int:
    """Of a dense call's queries."""
    (batch, queries, heads, _), kv_heads = call.q.shape, call.k.shape[2]
    return batch * kv_heads * -(-(heads // kv_heads) * round_up(queries, _FRAGMENT_ROWS) // rows)


def _rows_of_busiest_block(call: Call, rows: int, blocks: int) -> float:
    """Counted as rows that see every key."""
    waves = tile_count(call, rows) / blocks
    is_causal = call.window_right < OPEN_SIDE <= call.window_left
    if is_causal and 2 * call.q.shape[1] > call.k.shape[1]:  # short tiles fill the long ones' gaps
        return rows * max(waves / 2, 1)
    return rows * math.ceil(waves)
