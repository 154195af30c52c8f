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
from ..primitives.scalar import clamp, lane_index, ptx, select
from ..primitives.sequences import Span
from ..primitives.tile import Tile
from ..primitives.tma import RowSource, RunSource
from .features import PAGE_BOX_ROWS, PAGED, SCATTERED
from .inputs import AttentionInputs
from .kv_cache import KvCache
from .variants import TileShape

_ROWS_AT_ONCE = 4  # that a warp copies in one cp.async, a panel of each
_LOOKAHEAD = 128  # keys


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
    box_rows = (variant.keys, PAGE_BOX_ROWS) if features.kv_source == PAGED else (variant.keys,)
    return [CacheSource(cache, x, *(RunSource.of(x, rows) for rows in box_rows)) for x in tensors]


@dataclass(frozen=True)
class TensorSource:
    boxes: RowSource

    def fill(self, channel: Channel, item: Int32, tile: Tile, run: KeyRun) -> None:
        channel.acquire(item)
        channel.expect(item)
        self.boxes.load(tile, *run, channel.full(item))


@dataclass(frozen=True)
class CacheSource:
    """TMA boxes, none of which crosses a page: one for the tile, or else one for each lane."""

    cache: KvCache
    tensor: cute.Tensor
    tiles: RunSource
    parts: Any = None  # for pages

    @cute.jit
    def fill(self, channel: Channel, item: Int32, tile: Tile, run: KeyRun) -> None:
        if cutlass.const_expr(self.parts is None):  # noqa: SIM114 (decided while compiling)
            self._fill_at_once(channel, item, tile, run)
        elif self.cache.page_size.divide(run.first)[1] + tile.rows <= self.cache.k.shape[1]:
            self._fill_at_once(channel, item, tile, run)
        else:
            self._fill_in_parts(channel, item, tile, run)

    def _fill_at_once(self, channel: Channel, item: Int32, tile: Tile, run: KeyRun) -> None:
        origin = _of_lane(self._origin(run, run.first, tile.rows), Int32(0))
        channel.acquire(item)
        channel.expect(item)
        self.tiles.load(tile, origin, channel.full(item))

    @cute.jit
    def _fill_in_parts(self, channel: Channel, item: Int32, tile: Tile, run: KeyRun) -> None:
        rows = self.parts.box_rows
        origin = self._origin(run, run.first + rows * lane_index(), rows)
        channel.acquire(item)
        channel.expect(item)
        for box in cutlass.range(tile.rows // rows, unroll=1):
            self.parts.load(tile.view(row=box * rows), _of_lane(origin, box), channel.full(item))

    def _origin(self, run: KeyRun, key: Int32, most_rows: int) -> list[Int32]:
        slot = self.cache.slot(run.keys, key)
        rows = select(self.cache.has(slot), clamp(run.keys.length - key, 0, most_rows), 0)
        end = offset_of(self.tensor, slot.page, slot.row + rows, run.head)
        return RunSource.origin(select(rows > 0, end, 0), rows)


@dataclass(frozen=True)
class GatheringSource:
    """cp.async, for pages of any size. The lanes look up one row each."""

    cache: KvCache
    tensor: cute.Tensor

    def fill(self, channel: Channel, item: Int32, tile: Tile, run: KeyRun) -> None:
        # Wider heads leave the producer few registers, and their steps leave it more time.
        is_narrow = max(self.cache.k.shape[3], self.cache.v.shape[3]) <= 128
        if is_narrow:
            later = run.first + _LOOKAHEAD + lane_index() * -(-tile.rows // 32)
            ptx("prefetch.global.L1 [{$r0}];", self.cache.entry(run.keys, later)[0])
        channel.acquire(item)
        self.gather(tile, run, Int32(0), tile.rows, 4 if is_narrow else 1)
        channel.publish_copies(item)

    @cute.jit
    def gather(
        self,
        tile: Tile,
        run: KeyRun,
        first_row: Int32,
        rows: Constexpr[int],
        shuffles: Constexpr[int] = 1,
    ) -> None:
        """Start copying some rows, with so many shuffles in flight. A warp calls this."""
        at_once = 32 if cutlass.const_expr(rows % 32 == 0) else min(rows, 16)
        for first in cutlass.range(first_row, first_row + rows, at_once, unroll=1):
            key = run.first + first + lane_index()
            slot = self.cache.slot(run.keys, key)
            address = self.cache.address(self.tensor, slot, run.head, key < run.keys.length)
            for ahead in cutlass.range(0, at_once, shuffles * _ROWS_AT_ONCE, unroll=1):
                self._copy(tile, first, ahead + (lane_index() >> 3), address, shuffles)

    def _copy(self, tile: Tile, first: Int32, lane: Int32, address: Int64, count: int) -> None:
        lanes = [lane + i * _ROWS_AT_ONCE for i in range(count)]
        sources = [Int64(cute.arch.shuffle_sync(address, own)) for own in lanes]
        for own, source in zip(lanes, sources, strict=True):
            async_copy.load_row(tile, first + own, source, self.tensor.shape[3])


def _of_lane(values: list[Int32], lane: Int32) -> list[Int32]:
    return [Int32(cute.arch.shuffle_sync(value, lane)) for value in values]
