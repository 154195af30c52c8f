"""The items of the kernel for the gradients: some columns of 128 rows of dQ, dK or dV.

A step multiplies 128 x 64 weights by 64 rows of another tensor.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from fa_sm90._toolkit.attention.mask import Interval, no_keys, warp_hull
from fa_sm90._toolkit.primitives.scalar import ceil_div, divide, lane_index, larger, select, smaller
from fa_sm90._toolkit.primitives.sequences import KEYS, QUERIES
from fa_sm90._toolkit.wide.backward_pass import WideBackwardPass
from fa_sm90._toolkit.wide.key_rows import KeyRows
from fa_sm90._toolkit.wide.query_rows import QueryRows
from fa_sm90.wide_backward.chunk import QueryChunk
from fa_sm90.wide_backward.variants import DEPTH, TILE, WEIGHTS_BYTES, Sm90WideBackwardVariant

WEIGHTS_ROW_BYTES = 2 * TILE


class Sources(NamedTuple):
    """Of one step."""

    weights: list[Int64]  # each consumer's 64 x 64, or 0 for zeros
    row: Int64  # the one that this lane looks up
    dim: Int32 | int


class Target(NamedTuple):
    rows: list[Int64]  # 0 for one that does not exist
    dim: Int32 | int
    factor: Float32


@dataclass(frozen=True)
class Items:
    variant: Constexpr[Sm90WideBackwardVariant]
    backward: WideBackwardPass
    chunk: QueryChunk

    @property
    def of_queries(self) -> Int32:
        """How many there are. These are the longest, and come first."""
        return self.chunk.heads * self.chunk.tiles * self.dk_parts

    @property
    def of_keys(self) -> Int32:
        return self.chunk.heads * self._key_tiles * self._key_parts

    @property
    def dk_parts(self) -> int:
        return int(self.variant.parts(self.variant.features.head_dim))

    def has_query_item(self, number: Int32) -> Boolean:
        tile = divide(divide(number, self.dk_parts)[0], self.chunk.tiles)[1]
        return self.backward.has_work(QUERIES, self.chunk.first_tile + tile)

    def query_item(self, number: Int32) -> "QueryItem":
        rest, part = divide(number, self.dk_parts)
        head, tile = divide(rest, self.chunk.tiles)
        queries, keys = self._describe(head, tile)
        keys = replace(keys, run=Interval(keys.run.lo & -DEPTH, keys.run.hi))
        steps = ceil_div(larger(keys.run.hi - keys.run.lo, 0), DEPTH)
        return QueryItem(self, queries, keys, steps, part * self.variant.columns, head, tile)

    def key_item(self, number: Int32) -> "KeyItem":
        rest, part = divide(number, self._key_parts)
        head, index = divide(rest, self._key_tiles)
        find = self._of_list if self.variant.features.key_indices else self._of_sequence
        queries, keys, tiles, first_row = find(head, index)
        is_dv = part >= self.dk_parts
        column = select(is_dv, part - self.dk_parts, part) * self.variant.columns
        steps = (
            larger(tiles.hi - tiles.lo, 0) * (TILE // DEPTH) * (1 + self.variant.features.latent)
        )
        return KeyItem(self, queries, keys, steps, column, head, tiles.lo, first_row, is_dv)

    @property
    def _key_tiles(self) -> Int32:
        chunk = self.chunk
        return chunk.tiles * chunk.pitch if self.variant.features.key_indices else chunk.key_tiles

    @property
    def _key_parts(self) -> int:
        features = self.variant.features
        return self.dk_parts + int(
            0 if features.latent else self.variant.parts(features.head_dim_v)
        )

    def _describe(self, head: Int32, tile: Int32) -> tuple[QueryRows, KeyRows]:
        place = (self.chunk.first_tile + tile, self.chunk.first_head + head)
        return self.backward.describe(QUERIES, *place)

    def _of_list(self, head: Int32, index: Int32) -> tuple[QueryRows, KeyRows, Interval, Int32]:
        tile, key_tile = divide(index, self.chunk.pitch)
        queries, keys = self._describe(head, tile)
        keys = replace(keys, run=Interval(TILE * key_tile, keys.run.hi))
        return queries, keys, Interval(tile, select(keys.run.is_empty, tile, tile + 1)), Int32(0)

    def _of_sequence(self, head: Int32, index: Int32) -> tuple[QueryRows, KeyRows, Interval, Int32]:
        """`index` counts from the first key tile of the chunk's first sequence."""
        backward, sequences, chunk = self.backward, self.backward.sequences, self.chunk
        number = sequences.holding(QUERIES, chunk.first_tile).first_tiles[KEYS] + index
        sequence = sequences.holding(KEYS, number)
        first_key = TILE * (number - sequence.first_tiles[KEYS])
        start = sequence.first_tiles[QUERIES] - chunk.first_tile
        end = smaller(start + sequences.tiles_in(QUERIES, sequence.queries.length), chunk.tiles)
        end = select(backward.has_work(KEYS, number), end, 0)
        tiles = self._tiles_that_meet(Interval(larger(start, 0), end), first_key)
        rows = Interval(Int32(0), sequence.queries.length * backward.group.value)
        runs = (rows, Interval(first_key, sequence.keys.length))
        queries, keys = backward.rows(sequence, chunk.first_head + head, *runs)
        return queries, keys, tiles, backward.first_row(sequence, tiles.lo - start)

    @cute.jit
    def _tiles_that_meet(self, candidates: Interval, first_key: Int32) -> Interval:
        lo, hi = no_keys()
        for tile in cutlass.range(candidates.lo + lane_index(), candidates.hi, 32, unroll=1):
            meets = self.chunk.hull(tile).meets(first_key, TILE)
            lo, hi = select(meets, smaller(lo, tile), lo), select(meets, tile + 1, hi)
        return warp_hull([Interval(lo, hi)])


@dataclass(frozen=True)
class Item:
    items: Items
    queries: QueryRows
    keys: KeyRows
    steps: Int32
    first_column: Int32
    head: Int32

    @property
    def _scale(self) -> Float32:
        """What is left of it: the dS of latent keys have it already."""
        return (
            Float32(1) if self.items.variant.features.latent else self.items.backward.inputs.scale
        )


@dataclass(frozen=True)
class QueryItem(Item):
    tile: Int32
    is_of_keys = False

    def sources(self, step: Int32, row: Int32) -> Sources:
        k, (key_tile, key) = (
            self.items.backward.inputs.k,
            divide(self.keys.run.lo + DEPTH * step, TILE),
        )
        start = self.items.chunk.slot(self.head, self.tile, key_tile) + Int64(2 * key)
        self.keys.prefetch(DEPTH * (step + 2) + row)
        (address,) = self.keys.addresses(self.keys.row(DEPTH * step + row), [k])
        return Sources([start, start + DEPTH * WEIGHTS_ROW_BYTES], address, k.shape[3])

    def target(self, rows: list[Int32]) -> Target:
        dq = self.items.backward.tensors.dq
        addresses = [self.queries.addresses(self.queries.row(row), [dq])[0] for row in rows]
        return Target(addresses, dq.shape[3], self._scale)


@dataclass(frozen=True)
class KeyItem(Item):
    """With latent keys, its steps take dK and dV in turn."""

    first_tile: Int32
    first_row: Int32  # of that tile. Those of later tiles come before it
    is_dv: Boolean
    is_of_keys = True

    def sources(self, step: Int32, row: Int32) -> Sources:
        backward, chunk, features = (
            self.items.backward,
            self.items.chunk,
            self.items.variant.features,
        )
        is_dv = self.is_dv
        if features.latent:
            step, is_dv = step >> 1, (step & 1) != 0
        later, half = divide(step, TILE // DEPTH)
        tile, first_key = self.first_tile + later, self.keys.run.lo
        is_written = chunk.hull(tile).meets(first_key, TILE)
        start = chunk.slot(self.head, tile, divide(first_key, TILE)[0])
        start += Int64(select(is_dv, Int32(WEIGHTS_BYTES), 0) + half * DEPTH * WEIGHTS_ROW_BYTES)
        weights = [select(is_written, start + 2 * DEPTH * i, 0) for i in range(2)]
        coords = self.queries.row(self.first_row - TILE * later + DEPTH * half + row)
        of_q, of_dout = self.queries.addresses(coords, (backward.inputs.q, backward.tensors.dout))
        return Sources(weights, select(is_dv, of_dout, of_q), self._dim(is_dv))

    def target(self, rows: list[Int32]) -> Target:
        tensors = [
            x
            for x in (self.items.backward.tensors.dk, self.items.backward.tensors.dv)
            if x is not None
        ]
        both = [self.keys.addresses(self.keys.row(row), tensors) for row in rows]
        addresses = [select(self.is_dv, of_row[-1], of_row[0]) for of_row in both]
        return Target(addresses, self._dim(self.is_dv), select(self.is_dv, Float32(1), self._scale))

    def _dim(self, is_dv: Boolean) -> Int32:
        features = self.items.variant.features
        return select(is_dv, Int32(features.head_dim_v), features.head_dim)
