"""Where a forward kernel's tiles of K and V come from: tensors, or a dense or paged cache.

Whatever lies past a sequence's last key, or in a page that does not exist, reads as 0.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from ..primitives import async_copy
from ..primitives.channel import Channel
from ..primitives.memory import offset_of
from ..primitives.scalar import clamp, lane_index, select
from ..primitives.sequences import Span
from ..primitives.tile import Tile
from ..primitives.tma import RowSource, RunSource
from .features import PAGE_BOX_ROWS, PAGED, SCATTERED
from .inputs import AttentionInputs
from .kv_cache import KvCache
from .variants import TileShape

_ROWS_AT_ONCE = 4  # that a warp copies in one cp.async, a panel of each


class KeyRun(NamedTuple):
    """The keys of one tile."""

    keys: Span
    head: Int32
    first: Int32


class KvSource(Protocol):
    def fill(self, channel: Channel, item: Int32, tile: Tile, run: KeyRun) -> None:
        """Acquire the item, whose buffer is the tile, and start its load. A warp calls this."""


def kv_sources(variant: TileShape, inputs: AttentionInputs, tma: bool = True) -> list[Any]:
    """Those of K and of V."""
    features, cache, tensors = variant.features, KvCache.of(inputs), (inputs.k, inputs.v)
    if not features.kv_source:
        return [TensorSource(RowSource.of(x, variant.keys, features.packed)) for x in tensors]
    if features.kv_source == SCATTERED or not tma:
        return [GatheringSource(cache, x) for x in tensors]
    rows = PAGE_BOX_ROWS if features.kv_source == PAGED else variant.keys
    return [CacheSource(cache, x, RunSource.of(x, rows)) for x in tensors]


@dataclass(frozen=True)
class TensorSource:
    boxes: RowSource

    def fill(self, channel: Channel, item: Int32, tile: Tile, run: KeyRun) -> None:
        channel.acquire(item)
        channel.expect(item)
        self.boxes.load(tile, *run, channel.full(item))


@dataclass(frozen=True)
class CacheSource:
    """TMA boxes, none of which crosses a page. The lanes look up one each."""

    cache: KvCache
    tensor: cute.Tensor
    boxes: RunSource

    @cute.jit
    def fill(self, channel: Channel, item: Int32, tile: Tile, run: KeyRun) -> None:
        rows = self.boxes.box_rows
        origin = self._origin(run, run.first + rows * lane_index())
        channel.acquire(item)
        channel.expect(item)
        for box in cutlass.range(tile.rows // rows, unroll=1):
            self.boxes.load(tile.view(row=box * rows), _of_lane(origin, box), channel.full(item))

    def _origin(self, run: KeyRun, key: Int32) -> list[Int32]:
        slot = self.cache.slot(run.keys, key)
        rows = select(self.cache.has(slot), clamp(run.keys.length - key, 0, self.boxes.box_rows), 0)
        end = offset_of(self.tensor, slot.page, slot.row + rows, run.head)
        return RunSource.origin(select(rows > 0, end, 0), rows)


@dataclass(frozen=True)
class GatheringSource:
    """cp.async, for pages of any size. The lanes look up one row each."""

    cache: KvCache
    tensor: cute.Tensor

    def fill(self, channel: Channel, item: Int32, tile: Tile, run: KeyRun) -> None:
        channel.acquire(item)
        self.gather(tile, run, Int32(0), tile.rows)
        channel.publish_copies(item)

    @cute.jit
    def gather(self, tile: Tile, run: KeyRun, first_row: Int32, rows: Constexpr[int]) -> None:
        """Start copying some rows of the tile. A warp calls this."""
        at_once = 32 if cutlass.const_expr(rows % 32 == 0) else min(rows, 16)
        unroll = 2 if cutlass.const_expr(self.cache.k.shape[3] <= 128) else 1  # for registers
        for first in cutlass.range(first_row, first_row + rows, at_once, unroll=1):
            key = run.first + first + lane_index()
            slot = self.cache.slot(run.keys, key)
            address = self.cache.address(self.tensor, slot, run.head, key < run.keys.length)
            for ahead in cutlass.range(0, at_once, _ROWS_AT_ONCE, unroll=unroll):
                own = ahead + (lane_index() >> 3)
                source = Int64(cute.arch.shuffle_sync(address, own))
                async_copy.load_row(tile, first + own, source, self.tensor.shape[3])


def _of_lane(values: list[Int32], lane: Int32) -> list[Int32]:
    return [Int32(cute.arch.shuffle_sync(value, lane)) for value in values]
