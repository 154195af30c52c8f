"""A step's part of a block mask in shared memory: its entry, a note, and its cells' bits.

Where there is no room for those, it holds their places. The producer fills a stage under the
barriers of the tile that it belongs to.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from fa_sm90._toolkit.attention.block_mask import StepBits
from fa_sm90._toolkit.attention.list_layout import CELL_BYTES
from fa_sm90._toolkit.attention.tile_lists import ListEntry, ResidentTile, TileLists
from fa_sm90._toolkit.primitives import async_copy
from fa_sm90._toolkit.primitives.channel import Channel
from fa_sm90._toolkit.primitives.memory import load, store_if
from fa_sm90._toolkit.primitives.scalar import divide, lane_index
from fa_sm90.variants import MASK_HEADER_BYTES


class FetchedStep(NamedTuple):
    """What the producer reads before it waits for a buffer."""

    entry: ListEntry
    note: Int32  # the streaming tile's first query, or where keys stream, the next step's entry
    place: Int32  # each of the first lanes has that of one cell

    @staticmethod
    def of(
        lists: TileLists, tile: ResidentTile, entry: ListEntry, head: Int32, start: Int32
    ) -> "FetchedStep":
        band, cell = divide(lane_index() & 7, lists.cells_in_band)
        return FetchedStep(entry, start, lists.place(tile, head, start, band, cell))


@dataclass(frozen=True)
class MaskStage:
    """The rows of a band's cells follow each other, so a tile of queries may start at any."""

    lists: TileLists
    address: Int32
    cell_bytes: Constexpr[int]

    @staticmethod
    def of(lists: TileLists, ring: Channel, item: Int32) -> "MaskStage":
        cell_bytes = (ring.stage_bytes - MASK_HEADER_BYTES) // (lists.bands * lists.cells_in_band)
        return MaskStage(lists, ring.buffer(item), cell_bytes)

    @cute.jit
    def fill(self, step: FetchedStep, carrier: Channel, item: Int32) -> None:
        """The carrier's item must be acquired, and not yet published."""
        store_if(lane_index() == 0, self.address, [step.entry.word, step.note])
        cells = self.lists.bands * self.lists.cells_in_band
        if cutlass.const_expr(self.cell_bytes < CELL_BYTES):
            store_if(lane_index() < cells, self._cells + 4 * lane_index(), [step.place])
        elif step.entry.has_partial_band:
            for number in cutlass.range(cells, unroll=1):
                bits = self.lists.mask.bits_at(Int32(cute.arch.shuffle_sync(step.place, number)))
                half, chunk = divide(lane_index(), 16)
                target = self._bits(*divide(number, self.lists.cells_in_band))
                target += half * self._half_bytes + 16 * chunk
                async_copy.copy_chunk(target, bits + Int64(16 * lane_index()), Int32(16))
            carrier.await_copies(item)
        cute.arch.sync_warp()

    def entry(self) -> ListEntry:
        return ListEntry(cute.arch.make_warp_uniform(load(self.address, Int32)[0]))

    def note(self) -> Int32:
        return load(self.address + 4, Int32)[0]

    def bits(self, entry: ListEntry, band: Int32, row: Int32, key: Int32) -> StepBits:
        count, is_partial = self.lists.cells_in_band, entry.is_partial(band)
        if self.cell_bytes == CELL_BYTES:
            cells = [self._bits(band, cell) for cell in range(count)]
            return StepBits(is_partial, cells, row, key, self._half_bytes)
        places = (load(self._cells + 4 * (band * count + n), Int32)[0] for n in range(count))
        return StepBits(is_partial, list(map(self.lists.mask.bits_at, places)), row, key)

    def _bits(self, band: Int32, cell: Int32 | int) -> Int32:
        return self._cells + 2 * band * self._half_bytes + cell * (CELL_BYTES // 2)

    @property
    def _cells(self) -> Int32:
        return self.address + MASK_HEADER_BYTES

    @property
    def _half_bytes(self) -> int:
        return self.lists.cells_in_band * CELL_BYTES // 2
