"""What each step of the ring computes. It follows from sizes and the window alone."""

from __future__ import annotations

import functools
from typing import NamedTuple

from fa_core.backend import OPEN_SIDE
from fa_core.backend.sharding import Chunk, Layout


class Block(NamedTuple):
    """Some of this rank's rows against some keys of a visiting shard."""

    rows: slice  # in the shards
    keys: slice
    first_row: int  # in the whole sequence
    first_key: int
    window_left: int  # the call's window, as the op needs it for these rows and keys
    window_right: int


class Step(NamedTuple):
    distance: int  # the visiting shard is that of the rank this far behind
    blocks: tuple[Block, ...]


class Geometry(NamedTuple):
    layout: Layout
    rows: int  # of a shard
    keys: int
    window_left: int
    window_right: int


@functools.lru_cache(maxsize=256)
def steps(geometry: Geometry) -> tuple[Step, ...]:
    """The rank's own shard, then each distance at which any rank sees a key."""
    _, rank, size = geometry.layout.group
    return tuple(
        Step(distance, _blocks(geometry, rank, distance))
        for distance in range(size)
        if distance == 0 or any(_blocks(geometry, other, distance) for other in range(size))
    )


def _blocks(geometry: Geometry, rank: int, distance: int) -> tuple[Block, ...]:
    layout = geometry.layout
    blocks = (
        _block(geometry, rows, keys)
        for rows in layout.chunks(rank, geometry.rows)
        for keys in layout.chunks((rank - distance) % layout.group.size, geometry.keys)
    )
    return tuple(block for block in blocks if block is not None)


def _block(geometry: Geometry, rows: Chunk, keys: Chunk) -> Block | None:
    """The part of two chunks that the window touches. Cut to that, no side of it is negative."""
    left, right = geometry.window_left, geometry.window_right
    shift = (geometry.keys - geometry.rows) * geometry.layout.group.size
    first_row = max(rows.start, keys.start - right - shift)
    end_row = min(rows.stop, keys.stop + left - shift)
    first_key = max(keys.start, first_row + shift - left)
    end_key = min(keys.stop, end_row + shift + right)
    if first_row >= end_row or first_key >= end_key:
        return None
    lead = end_row + shift - end_key  # the op puts the last row at the last key
    return Block(
        _in_shard(rows, first_row, end_row),
        _in_shard(keys, first_key, end_key),
        first_row,
        first_key,
        left if left == OPEN_SIDE else min(left - lead, OPEN_SIDE),
        right if right == OPEN_SIDE else min(right + lead, OPEN_SIDE),
    )


def _in_shard(chunk: Chunk, start: int, stop: int) -> slice:
    return slice(start - chunk.start + chunk.offset, stop - chunk.start + chunk.offset)
