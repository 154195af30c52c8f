"""The TMA loads of a warp-specialised forward, by its scheduler and producer warps."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from ..primitives.channel import Channel
from ..primitives.fragment import FRAGMENT_ROWS
from ..primitives.tile import Tile
from ..primitives.tma import RowSource
from ..primitives.warp_roles import WorkQueue
from .forward_pass import ForwardPass, ForwardWork
from .inputs import AttentionInputs
from .variants import TileShape


class ForwardSources(NamedTuple):
    q: RowSource
    k: RowSource
    v: RowSource

    @staticmethod
    def of(variant: TileShape, inputs: AttentionInputs) -> "ForwardSources":
        boxes = ((inputs.q, FRAGMENT_ROWS), (inputs.k, variant.keys), (inputs.v, variant.keys))
        return ForwardSources(*(RowSource.of(*box, variant.features.packed) for box in boxes))


@dataclass(frozen=True)
class ForwardLoads:
    variant: TileShape
    sources: ForwardSources
    forward: ForwardPass
    queue: WorkQueue
    prefetches_queries: bool  # worth it where their only buffer is in use until a tile ends
    q: Channel
    k: Channel
    v: Channel

    @cute.jit
    def load_queries(self, work: ForwardWork, tile_index: Int32) -> None:
        fragments = self.variant.rows // FRAGMENT_ROWS
        if cutlass.const_expr(len(self.prefetched()) > 0):
            for index in cutlass.range(fragments, unroll=1):
                self._prefetch_fragment(work, tile_index, index)
        self.q.acquire(tile_index)
        self.q.expect(tile_index)
        for index in cutlass.range(fragments, unroll=1):
            self._load_fragment(work, tile_index, index)

    def resident(self, buffer: Int32) -> list[tuple[RowSource, Tile]]:
        """What a buffer of `q` holds."""
        return [(self.sources.q, self.tile(buffer, self.variant.rows))]

    def prefetched(self) -> list[RowSource]:
        """What to bring into L2 as soon as a tile is claimed."""
        return [self.sources.q] if self.prefetches_queries else []

    @cute.jit
    def produce_kv(self, work: ForwardWork, tile_index: Int32, first: Int32) -> None:
        for step in cutlass.range(work.steps, unroll=1):
            self.queue.report_progress(tile_index, step, work.steps)
            self._load_keys(work, step, first + step)

    def tile(self, address: Int32, rows: int) -> Tile:
        return Tile(address, rows, self.forward.out.element_type)

    def _prefetch_fragment(self, work: ForwardWork, tile_index: Int32, index: Int32) -> None:
        row, head = self.forward.place_of_fragment(work, index)
        for source in self.prefetched():
            source.prefetch(
                self.tile(self.q.buffer(tile_index), self.variant.rows), work.queries, head, row
            )

    def _load_fragment(self, work: ForwardWork, tile_index: Int32, index: Int32) -> None:
        row, head = self.forward.place_of_fragment(work, index)
        for source, tile in self.resident(self.q.buffer(tile_index)):
            target = tile.view(row=index * FRAGMENT_ROWS)
            source.load(target, work.queries, head, row, self.q.full(tile_index))

    def _load_keys(self, work: ForwardWork, step: Int32, item: Int32) -> None:
        row = work.first_key + step * self.variant.keys
        for channel, source in ((self.k, self.sources.k), (self.v, self.sources.v)):
            tile = self.tile(channel.acquire(item), self.variant.keys)
            channel.expect(item)
            source.load(tile, work.keys, work.kv_head, row, channel.full(item))
