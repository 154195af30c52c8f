"""Choosing among forwards whose tiles have different shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fa_core.backend import OPEN_SIDE, Call
from fa_sm90._toolkit.primitives.sizes import round_up
from fa_sm90.variants import Sm90ForwardVariant

_FRAGMENT_ROWS = 16  # a tile holds whole fragments of a group's heads
_SMALL_CALL_KEYS = 1024  # under a causal mask any number, as a short tile runs beside a long one


class RatedForward(NamedTuple):
    variant: Sm90ForwardVariant
    score_time: float  # where it suits, as a multiple of that of the plan's own forward
    is_for_small_calls: bool = False


def fastest(call: Call, forwards: Sequence[RatedForward], multiprocessors: int) -> int:
    """The index of the one that wastes least on a dense call, in padding and in idle blocks."""

    def time(forward: RatedForward) -> float:
        variant = forward.variant
        if variant.blocks > 1 and call.sm_margin:  # they would spread over the margin
            return math.inf
        if forward.is_for_small_calls and not _is_small(call, variant, multiprocessors):
            return math.inf
        keys = round_up(call.k.shape[1], variant.keys)
        return forward.score_time * keys * _most_rows(call, variant, multiprocessors)

    return forwards.index(min(forwards, key=time))


def tile_count(call: Call, rows: int) -> int:
    """Of a dense call's queries."""
    (batch, queries, heads, _), kv_heads = call.q.shape, call.k.shape[2]
    return batch * kv_heads * -(-(heads // kv_heads) * round_up(queries, _FRAGMENT_ROWS) // rows)


def _is_small(call: Call, variant: Sm90ForwardVariant, multiprocessors: int) -> bool:
    is_one_wave = tile_count(call, variant.rows) <= variant.blocks * multiprocessors
    return is_one_wave and (call.k.shape[1] <= _SMALL_CALL_KEYS or _is_triangular(call))


def _most_rows(call: Call, variant: Sm90ForwardVariant, multiprocessors: int) -> float:
    """Of any multiprocessor, counted as rows that see every key."""
    tiles = tile_count(call, variant.rows) / multiprocessors
    if _is_triangular(call):  # short tiles fill the long ones' gaps
        return variant.rows * max(tiles / 2, min(tiles, variant.blocks), 1)
    return variant.rows * math.ceil(tiles)


def _is_triangular(call: Call) -> bool:
    is_causal = call.window_right < OPEN_SIDE <= call.window_left
    return is_causal and 2 * call.q.shape[1] > call.k.shape[1]
