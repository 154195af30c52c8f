"""A step's part of a block mask in shared memory: its entry, a note, and its cells' bits.

Where there is no room for those, it holds their addresses. The producer fills a stage under the
barriers of the tile that it belongs to.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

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
    address: Int32
    bands: Constexpr[int]
    cells_in_band: Constexpr[int]
    cell_bytes: Constexpr[int]

    @staticmethod
    def of(lists: TileLists, ring: Channel, item: Int32) -> "MaskStage":
        cell_bytes = (ring.stage_bytes - MASK_HEADER_BYTES) // (lists.bands * lists.cells_in_band)
        return MaskStage(ring.buffer(item), lists.bands, lists.cells_in_band, cell_bytes)

    @cute.jit
    def fill(self, lists: TileLists, step: FetchedStep, carrier: Channel, item: Int32) -> None:
        """The carrier's item must be acquired, and not yet published."""
        store_if(lane_index() == 0, self.address, [step.entry.word, step.note])
        cells = self.bands * self.cells_in_band
        if cutlass.const_expr(self.cell_bytes < CELL_BYTES):
            store_if(
                lane_index() < cells, self._cell(lane_index()), [lists.mask.bits_at(step.place)]
            )
        elif step.entry.has_partial_band:
            for cell in cutlass.range(cells, unroll=1):
                bits = lists.mask.bits_at(Int32(cute.arch.shuffle_sync(step.place, cell)))
                target = self._cell(cell) + 16 * lane_index()
                async_copy.copy_chunk(target, bits + Int64(16 * lane_index()), Int32(16))
            carrier.await_copies(item)
        cute.arch.sync_warp()

    def entry(self) -> ListEntry:
        return ListEntry(cute.arch.make_warp_uniform(load(self.address, Int32)[0]))

    def note(self) -> Int32:
        return load(self.address + 4, Int32)[0]

    def bits_of_band(self, band: Int32) -> list[Any]:
        cells = [self._cell(band * self.cells_in_band + n) for n in range(self.cells_in_band)]
        return cells if self.cell_bytes == CELL_BYTES else [load(x, Int64)[0] for x in cells]

    def _cell(self, number: Int32) -> Int32:
        return self.address + MASK_HEADER_BYTES + number * self.cell_bytes
