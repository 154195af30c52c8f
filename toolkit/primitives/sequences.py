"""Where the sequences of a call are, and how their tiles are numbered."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Constexpr, Int32, Int64, cute

from .fragment import FRAGMENT_ROWS
from .memory import load
from .scalar import ceil_div, divide, lane_index, select, smaller
from .sequence_table import SequenceTable

QUERIES, KEYS = 0, 1  # the two sides of a sequence


class Span(NamedTuple):
    """The rows of one sequence in a (batch, seq, heads, dim) tensor."""

    batch: Int32
    start: Int32
    length: Int32

    @staticmethod
    def empty() -> "Span":
        return Span(Int32(0), Int32(0), Int32(0))

    @property
    def end(self) -> Int32:
        return self.start + self.length

    def token(self, row: Int32) -> Int32:
        """Rows past the end read the last row, which keeps loads free of branches."""
        return self.start + smaller(row, self.length - 1)


class Sequence(NamedTuple):
    number: Int32
    queries: Span
    keys: Span
    first_tiles: tuple[Int32, Int32]  # by side, counted over the whole call
    is_padding: Int32  # rows outside cu_seqlens, which see nothing and are seen by nothing

    @property
    def visible_keys(self) -> Int32:
        return select(self.is_padding == 0, self.keys.length, 0)


@dataclass(frozen=True)
class Sequences:
    """A dense batch, or the table that `index_sequences` has written for a packed one."""

    table: Int64
    count: Int32
    rows: tuple[Int32, Int32]
    heads_in_tile: Int32  # query heads whose fragments share tiles
    tile_rows: Constexpr[tuple[int, int]]
    packed: Constexpr[bool]

    def tiles_in(self, side: int, length: Int32) -> Int32:
        fragments = ceil_div(length, FRAGMENT_ROWS) * (self.heads_in_tile if side == QUERIES else 1)
        return ceil_div(fragments, self.tile_rows[side] // FRAGMENT_ROWS)

    def splits_of(self, sequence: Sequence) -> Int32 | int:
        """Into how many runs its keys are cut. `total_tiles` counts a tile once for each."""
        return 1

    def total_tiles(self, side: int) -> Int32:
        if self.packed:
            return self._boundary(self.count)[2 + side]
        return self.count * self.tiles_in(side, self.rows[side])

    def most_tiles(self, side: int) -> Int32:
        """A bound on `total_tiles` that the host can compute."""
        if self.packed:
            return self.tiles_in(side, self.rows[side] + FRAGMENT_ROWS * self.count) + self.count
        return self.total_tiles(side)

    def holding(self, side: int, tile: Int32) -> Sequence:
        """The sequence that a tile belongs to. A whole warp calls this with the same tile."""
        if self.packed:
            number = search(self.count, lambda n: self._boundary(n)[2 + side], tile)
            return self._packed(number)
        return self._dense(divide(tile, self.tiles_in(side, self.rows[side]))[0])

    def holding_row(self, side: int, batch: Int32, row: Int32) -> Sequence:
        """The same for a row of a (batch, seq, heads, dim) tensor."""
        if self.packed:
            return self._packed(search(self.count, lambda n: self._boundary(n)[side], row))
        return self._dense(batch)

    def numbered(self, number: Int32) -> Sequence:
        return self._packed(number) if self.packed else self._dense(number)

    def _dense(self, batch: Int32) -> Sequence:
        queries, keys = (Span(batch, Int32(0), rows) for rows in self.rows)
        first_q, first_k = (batch * self.tiles_in(s, self.rows[s]) for s in (QUERIES, KEYS))
        return Sequence(batch, queries, keys, (first_q, first_k), Int32(0))

    def _packed(self, number: Int32) -> Sequence:
        start, end = self._boundary(number), self._boundary(number + 1)
        queries, keys = (Span(Int32(0), start[s], end[s] - start[s]) for s in (QUERIES, KEYS))
        is_padding = Int32((number == 0) | (number == self.count - 1))
        return Sequence(number, queries, keys, (start[2], start[3]), is_padding)

    def _boundary(self, number: Int32) -> list[Int32]:
        """First query row, first key row, first query tile and first key tile."""
        return load(self.table + SequenceTable.row(Int64(number)), Int32, 4)


@cute.jit
def search(count: Int32, start_of: Callable[[Int32], Int32], place: Int32) -> Int32:
    """The last of `count` sequences that starts at or before a place, as the first one must.

    A whole warp probes 32 of them a round. `start_of(count)` is read, and not used.
    """
    first = Int32(0)
    candidates = count
    while candidates > 1:
        stride = ceil_div(candidates, 32)
        ahead = lane_index() * stride
        starts = start_of(first + smaller(ahead, candidates))
        passed = cute.arch.vote_ballot_sync((ahead < candidates) & (starts <= place))
        skipped = (Int32(cute.arch.popc(passed)) - 1) * stride
        first += skipped
        candidates = smaller(stride, candidates - skipped)
    return first
