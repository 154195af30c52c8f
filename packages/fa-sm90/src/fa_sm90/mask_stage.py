"""A step's part of a block mask in shared memory: its cells' bits, then its entry and its start.

The producer fills a stage under the barriers of the tile that it belongs to.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from fa_sm90._toolkit.attention.list_layout import CELL_BYTES
from fa_sm90._toolkit.attention.tile_lists import ListEntry, ResidentTile, TileLists
from fa_sm90._toolkit.primitives import async_copy
from fa_sm90._toolkit.primitives.channel import Channel
from fa_sm90._toolkit.primitives.memory import load, store_if
from fa_sm90._toolkit.primitives.scalar import divide, lane_index


class FetchedStep(NamedTuple):
    """What the producer reads before it waits for a buffer."""

    entry: ListEntry
    start: Int32  # of the streaming tile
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

    @staticmethod
    def of(lists: TileLists, ring: Channel, item: Int32) -> "MaskStage":
        return MaskStage(ring.buffer(item), lists.bands, lists.cells_in_band)

    @cute.jit
    def fill(self, lists: TileLists, step: FetchedStep, carrier: Channel, item: Int32) -> None:
        """The carrier's item must be acquired, and not yet published."""
        store_if(lane_index() == 0, self._header, [step.entry.word, step.start])
        if step.entry.has_partial_band:
            for cell in cutlass.range(self.bands * self.cells_in_band, unroll=1):
                bits = lists.mask.bits_at(Int32(cute.arch.shuffle_sync(step.place, cell)))
                target = self.address + cell * CELL_BYTES + 16 * lane_index()
                async_copy.copy_chunk(target, bits + Int64(16 * lane_index()), Int32(16))
            carrier.await_copies(item)
        cute.arch.sync_warp()

    def entry(self) -> ListEntry:
        return ListEntry(cute.arch.make_warp_uniform(load(self._header, Int32)[0]))

    def start(self) -> Int32:
        return load(self._header + 4, Int32)[0]

    def bits_of_band(self, band: Int32) -> list[Int32]:
        first = self.address + band * self.cells_in_band * CELL_BYTES
        return [first + cell * CELL_BYTES for cell in range(self.cells_in_band)]

    @property
    def _header(self) -> Int32:
        return self.address + self.bands * self.cells_in_band * CELL_BYTES
