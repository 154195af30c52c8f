"""The loads of a warp-specialised forward, by its scheduler and producer warps."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute

from ..primitives.channel import Channel
from ..primitives.fragment import FRAGMENT_ROWS
from ..primitives.tile import Tile
from ..primitives.tma import RowSource
from ..primitives.warp_roles import PRODUCER_WARP, WorkQueue
from .features import SCATTERED
from .forward_pass import ForwardPass, ForwardWork
from .inputs import AttentionInputs
from .kv_sources import KeyRun, KvSource, kv_sources
from .variants import TileShape

_VALUES_WARP = 3


class ForwardSources(NamedTuple):
    q: RowSource
    k: KvSource
    v: KvSource

    @staticmethod
    def of(variant: TileShape, inputs: AttentionInputs) -> "ForwardSources":
        q = RowSource.of(inputs.q, FRAGMENT_ROWS, variant.features.packed)
        return ForwardSources(q, *kv_sources(variant, inputs))


def producer_warps(variant: TileShape) -> int:
    """Pages take one warp long to look up and copy. In an FP8 kernel the others are busy."""
    return 2 if variant.features.has_pages and not variant.features.fp8_kv else 1


def kv_channel(variant: Any, name: str, readers: int) -> Channel:
    """One that a producer fills."""
    channel = Channel.of(variant.memory, name, readers)
    return replace(channel, fenced=variant.features.kv_source == SCATTERED)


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
        fragments = self.fragments_in_use(work)
        if cutlass.const_expr(len(self.prefetched()) > 0):
            for index in cutlass.range(fragments, unroll=1):
                self._prefetch_fragment(work, tile_index, index)
        self.q.acquire(tile_index)
        self.q.expect(tile_index, fragments * (self.q.stage_bytes // self.fragments))
        for index in cutlass.range(fragments, unroll=1):
            self._load_fragment(work, tile_index, index)

    @property
    def fragments(self) -> int:
        return self.variant.rows // FRAGMENT_ROWS

    def fragments_in_use(self, work: ForwardWork) -> Int32 | int:
        """The others are not loaded."""
        return self.fragments

    def resident(self, buffer: Int32) -> list[tuple[RowSource, Tile]]:
        """What a buffer of `q` holds."""
        return [(self.sources.q, self.tile(buffer, self.variant.rows))]

    def prefetched(self) -> list[RowSource]:
        """What to bring into L2 as soon as a tile is claimed."""
        return [self.sources.q] if self.prefetches_queries else []

    @property
    def loaded(self) -> tuple[Channel, Channel]:
        """Where K and V arrive."""
        return self.k, self.v

    @cute.jit
    def run_producers(self, warp: Int32) -> None:
        """Every warp of the first warpgroup calls this."""
        if warp == PRODUCER_WARP:
            self.queue.drain(self._produce)
        if cutlass.const_expr(producer_warps(self.variant) == 2):
            if warp == _VALUES_WARP:
                self.queue.drain(self._produce_values)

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

    @cute.jit
    def _produce(self, work: ForwardWork, tile_index: Int32, first: Int32) -> None:
        for step in cutlass.range(work.steps, unroll=1):
            self.queue.report_progress(tile_index, step, work.steps)
            run = self.forward.key_run(work, step)
            self._fill(0, run, first + step)
            if cutlass.const_expr(producer_warps(self.variant) == 1):
                self._fill(1, run, first + step)

    @cute.jit
    def _produce_values(self, work: ForwardWork, tile_index: Int32, first: Int32) -> None:
        for step in cutlass.range(work.steps, unroll=1):
            self._fill(1, self.forward.key_run(work, step), first + step)

    def _fill(self, which: int, run: KeyRun, item: Int32) -> None:
        channel, source = self.loaded[which], (self.sources.k, self.sources.v)[which]
        tile = self.tile(channel.buffer(item), self.variant.keys)
        source.fill(channel, item, tile, run)
