"""The two warps that feed a warp-specialised forward by TMA."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from ..primitives.channel import Channel
from ..primitives.fragment import FRAGMENT_ROWS
from ..primitives.roles import WorkQueue
from ..primitives.tile import Tile
from ..primitives.tma import RowSource
from .forward_pass import ForwardPass, Work
from .inputs import Inputs
from .plan import Tiles


class Sources(NamedTuple):
    q: RowSource
    k: RowSource
    v: RowSource

    @staticmethod
    def of(variant: Tiles, inputs: Inputs) -> "Sources":
        boxes = ((inputs.q, FRAGMENT_ROWS), (inputs.k, variant.keys), (inputs.v, variant.keys))
        return Sources(*(RowSource.of(*box, variant.features.packed) for box in boxes))


@dataclass(frozen=True)
class ForwardLoads:
    variant: Tiles
    sources: Sources
    forward: ForwardPass
    queue: WorkQueue
    prefetches_queries: bool  # worth it where their only buffer is in use until a tile ends
    q: Channel
    k: Channel
    v: Channel

    @cute.jit
    def load_queries(self, work: Work, turn: Int32) -> None:
        fragments = self.variant.rows // FRAGMENT_ROWS
        if cutlass.const_expr(len(self.prefetched()) > 0):
            for index in cutlass.range(fragments, unroll=1):
                self._prefetch_fragment(work, turn, index)
        self.q.acquire(turn)
        self.q.expect(turn)
        for index in cutlass.range(fragments, unroll=1):
            self._load_fragment(work, turn, index)

    def resident(self, buffer: Int32) -> list[tuple[RowSource, Tile]]:
        """What a buffer of `q` holds."""
        return [(self.sources.q, self.tile(buffer, self.variant.rows))]

    def prefetched(self) -> list[RowSource]:
        """What to bring into L2 as soon as a tile is claimed."""
        return [self.sources.q] if self.prefetches_queries else []

    @cute.jit
    def stream_keys(self, work: Work, turn: Int32, first: Int32) -> None:
        for step in cutlass.range(work.steps, unroll=1):
            self.queue.report_progress(turn, step, work.steps)
            self._load_keys(work, step, first + step)

    def tile(self, address: Int32, rows: int) -> Tile:
        return Tile(address, rows, self.forward.out.element_type)

    def _prefetch_fragment(self, work: Work, turn: Int32, index: Int32) -> None:
        row, head = self.forward.place_of_fragment(work, index)
        for source in self.prefetched():
            source.prefetch(
                self.tile(self.q.buffer(turn), self.variant.rows), work.queries, head, row
            )

    def _load_fragment(self, work: Work, turn: Int32, index: Int32) -> None:
        row, head = self.forward.place_of_fragment(work, index)
        for source, tile in self.resident(self.q.buffer(turn)):
            target = tile.view(row=index * FRAGMENT_ROWS)
            source.load(target, work.queries, head, row, self.q.full(turn))

    def _load_keys(self, work: Work, step: Int32, item: Int32) -> None:
        row = work.first_key + step * self.variant.keys
        for channel, source in ((self.k, self.sources.k), (self.v, self.sources.v)):
            tile = self.tile(channel.acquire(item), self.variant.keys)
            channel.expect(item)
            source.load(tile, work.keys, work.kv_head, row, channel.full(item))
