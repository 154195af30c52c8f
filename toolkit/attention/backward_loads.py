"""The TMA loads of a warp-specialised backward, by its scheduler and producer warps."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from ..primitives import tma
from ..primitives.channel import Channel
from ..primitives.tile import Tile
from ..primitives.tma import RowSource
from ..primitives.warp_roles import WorkQueue
from .backward_pass import BackwardPass, BackwardStep, BackwardWork
from .inputs import AttentionInputs
from .variants import TiledVariant


class BackwardSources(NamedTuple):
    q: RowSource
    k: RowSource
    v: RowSource
    dout: RowSource

    @staticmethod
    def of(variant: TiledVariant, inputs: AttentionInputs, dout: cute.Tensor) -> "BackwardSources":
        rows, keys = variant.rows, variant.keys
        boxes = ((inputs.q, rows), (inputs.k, keys), (inputs.v, keys), (dout, rows))
        return BackwardSources(*(RowSource.of(*box, variant.features.packed) for box in boxes))


@dataclass(frozen=True)
class BackwardLoads:
    variant: TiledVariant
    sources: BackwardSources
    backward: BackwardPass
    queue: WorkQueue
    k: Channel
    v: Channel
    q: Channel
    record: Channel  # travels with q, under its barriers
    dout: Channel

    def key_tile(self, address: Int32) -> Tile:
        return Tile(address, self.variant.keys, self.backward.dk.element_type)

    def query_tile(self, address: Int32) -> Tile:
        return Tile(address, self.variant.rows, self.backward.dk.element_type)

    def load_keys(self, work: BackwardWork, tile_index: Int32) -> None:
        self.load_key_tile(self.k, self.sources.k, work, tile_index)
        self.load_key_tile(self.v, self.sources.v, work, tile_index)

    def load_key_tile(
        self, channel: Channel, source: RowSource, work: BackwardWork, tile_index: Int32
    ) -> None:
        head, tile = self.backward.kv_head(work), self.key_tile(channel.acquire(tile_index))
        channel.expect(tile_index)
        source.load(tile, work.keys, head, work.first_key, channel.full(tile_index))

    @cute.jit
    def produce_queries(self, work: BackwardWork, tile_index: Int32, first: Int32) -> None:
        if work.steps == 0:
            self.queue.report_progress(tile_index, Int32(0), work.steps)
        for index in cutlass.range(work.steps, unroll=1):
            self.queue.report_progress(tile_index, index, work.steps)
            self.load_queries(work, index, first + index)

    def load_queries(self, work: BackwardWork, index: Int32, item: Int32) -> None:
        self.load_step(work, self.backward.step(work, index), item)

    def load_step(self, work: BackwardWork, step: BackwardStep, item: Int32) -> None:
        record_bytes = self.record.stage_bytes
        place = (work.queries, step.head, step.first_row)
        tile = self.query_tile(self.q.acquire(item))
        self.q.expect(item, self.q.stage_bytes + record_bytes)
        self.sources.q.load(tile, *place, self.q.full(item))
        tma.load_bytes(self.record.buffer(item), step.record, record_bytes, self.q.full(item))
        tile = self.query_tile(self.dout.acquire(item))
        self.dout.expect(item)
        self.sources.dout.load(tile, *place, self.dout.full(item))
