"""Under a block mask, each resident tile has a list of the streaming tiles that it meets.

Queries are resident in the forward and keys in the backward. A *band* is 64 rows of a resident
tile, which cross one line of cells.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Boolean, Constexpr, Int32, Int64, Uint32

from fa_core.backend.cells import CELL

from ..primitives.memory import load
from ..primitives.scalar import ceil_div, divide, select, smaller
from ..primitives.sequences import KEYS, QUERIES, Sequences
from .block_mask import MaskCells
from .list_layout import ENTRY_FLAGS, ListLayout, cells_across
from .scheduler import TileCoords, TileScheduler

_MOST_BANDS = 4


class ListEntry(NamedTuple):
    """A step's number among all that a tile could take, above its flags.

    Each band has two. Two more are for the bands' first cells, and for their others.
    """

    word: Int32

    @staticmethod
    def of(candidate: Int32, kept: list[Boolean], partial: list[list[Boolean]]) -> "ListEntry":
        """`partial` is by band and cell."""
        word = candidate << ENTRY_FLAGS
        for band, (is_kept, cells) in enumerate(zip(kept, partial, strict=True)):
            word |= Int32(is_kept) << band
            for cell, is_partial in enumerate(cells):
                word |= Int32(is_partial) << _MOST_BANDS + band
                word |= Int32(is_partial & is_kept) << 2 * _MOST_BANDS + min(cell, 1)
        return ListEntry(word)

    @property
    def candidate(self) -> Int32:
        return Int32(Uint32(self.word) >> ENTRY_FLAGS)

    def is_partial_at(self, cell: int) -> Boolean:
        """In any band that keeps a score."""
        return self.word & 1 << 2 * _MOST_BANDS + cell != 0

    def keeps(self, band: Int32) -> Boolean:
        return (self.word >> band) & 1 != 0

    def is_partial(self, band: Int32) -> Boolean:
        return (self.word >> band) & 1 << _MOST_BANDS != 0

    @property
    def has_partial_band(self) -> Boolean:
        return self.word & ((1 << _MOST_BANDS) - 1) << _MOST_BANDS != 0


class ResidentTile(NamedTuple):
    batch: Int32
    head: Int32  # of the queries, or in the backward a split of them
    number: Int32  # within the head


@dataclass(frozen=True)
class TileLists:
    mask: MaskCells
    sequences: Sequences
    layout: ListLayout
    members: Int32  # the query heads that a list tells apart
    repeats: Int32  # the query heads that each entry stands for
    side: Constexpr[int]
    is_ordered: Constexpr[bool]  # each entry is followed by its turn at the sums of dQ

    @staticmethod
    def of(
        mask: MaskCells,
        sequences: Sequences,
        side: int,
        heads: tuple[Int32, Int32],
        *,
        has_key_range: bool,
        is_ordered: bool = False,
    ) -> "TileLists":
        """`heads` is how many have tiles, and how many query heads each of those serves."""
        (own, served), batch = heads, Int32(sequences.count)
        by_head = mask.cells.shape[1] > 1
        members = select(by_head, Int32(served), 1)
        tiles = [ceil_div(sequences.rows[s], sequences.tile_rows[s]) for s in (QUERIES, KEYS)]
        layout = ListLayout(
            *(batch, Int32(own), tiles[side]),
            batch if has_key_range else Int32(mask.cells.shape[0]),
            select(by_head, Int32(own), 1),
            tiles[1 - side] * members,
            Int32(8 if is_ordered else 4),
        )
        repeats = select(by_head, Int32(1), served)
        return TileLists(mask, sequences, layout, members, repeats, side, is_ordered)

    @property
    def resident_rows(self) -> int:
        return int(self.sequences.tile_rows[self.side])

    @property
    def streaming_rows(self) -> int:
        return int(self.sequences.tile_rows[1 - self.side])

    @property
    def bands(self) -> int:
        assert self.resident_rows % CELL == 0 and self.resident_rows <= _MOST_BANDS * CELL
        return self.resident_rows // CELL

    @property
    def cells_in_band(self) -> int:
        """In one step."""
        return cells_across(self.streaming_rows)

    @property
    def has_one_row(self) -> Boolean:
        """Whether the mask is over keys alone, as a broadcast bias may be."""
        return (self.mask.cells.shape[2] == 1) & (self.sequences.rows[QUERIES] > CELL)

    def numbered(self, number: Int32, heads: Int32) -> ResidentTile:
        rest, tile = divide(number, self.layout.tiles)
        return ResidentTile(*divide(rest, heads), tile)

    def order(self, number: Int32) -> Int64:
        return self.sequences.table + self.layout.order(Int64(number))

    def length(self, tile: ResidentTile) -> Int64:
        return self.sequences.table + self.layout.length(self._list_of(tile))

    def slot(self, tile: ResidentTile, index: Int32) -> Int64:
        start = self.sequences.table + self.layout.entries(self._list_of(tile))
        return start + Int64(index * (8 if self.is_ordered else 4))

    def steps(self, tile: ResidentTile) -> Int32:
        return load(self.length(tile), Int32)[0] * self.repeats

    def entry(self, tile: ResidentTile, index: Int32) -> ListEntry:
        return ListEntry(*load(self.slot(tile, index), Int32))

    def head_and_start(self, tile: ResidentTile, candidate: Int32) -> tuple[Int32, Int32]:
        """The mask's head, and the streaming tile's first row. Query tiles descend."""
        if self.side == QUERIES:
            return tile.head, candidate * self.streaming_rows
        back, member = divide(candidate, self.members)
        last = divide(self.sequences.rows[QUERIES] - 1, self.streaming_rows)[0]
        return tile.head * self.members + member, (last - back) * self.streaming_rows

    def place(self, tile: ResidentTile, head: Int32, start: Int32, band: Any, cell: Any) -> Int32:
        """Of one of the cells of a band, in the step that starts at this row."""
        across = divide(start, CELL)[0] + cell
        if self.streaming_rows > CELL and self.streaming_rows % CELL:
            across = smaller(across, divide(start + (self.streaming_rows - 1), CELL)[0])
        lines = (tile.number * self.bands + band, across)
        return self.mask.place(tile.batch, head, *lines[:: 1 if self.side == QUERIES else -1])

    def bits_of_band(
        self, tile: ResidentTile, head: Int32, start: Int32, band: Int32
    ) -> list[Int64]:
        places = (self.place(tile, head, start, band, n) for n in range(self.cells_in_band))
        return list(map(self.mask.bits_at, places))

    def _list_of(self, tile: ResidentTile) -> Int64:
        layout = self.layout
        batch = smaller(tile.batch, layout.list_batch - 1)
        head = batch * layout.list_heads + smaller(tile.head, layout.list_heads - 1)
        return Int64(head * layout.tiles + tile.number)


@dataclass(frozen=True)
class ListScheduler(TileScheduler):
    """Tiles go out in the order that `tile_listing` has written. A tile's rank is its number."""

    lists: Any = None

    @staticmethod
    def over(lists: TileLists) -> "ListScheduler":
        heads = lists.layout.heads
        return ListScheduler(lists.sequences, heads, Int32(0), lists.side, None, False, lists=lists)

    def tile_coords(self, number: Int32) -> TileCoords:
        lists = self.lists
        batch, head, tile = lists.numbered(load(lists.order(number), Int32)[0], self.heads)
        return TileCoords(self.sequences.numbered(batch), head, tile, lists.layout.tiles)
