"""Streams a run of one request's keys and values through shared memory, whatever its pages."""

from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, cute

from ..attention.kv_cache import CacheSlot, KvCache
from ..attention.mask import Interval
from ..primitives import async_copy
from ..primitives.channel import Channel
from ..primitives.fp8 import WideningTile
from ..primitives.memory import registers
from ..primitives.scalar import lane_index, ptx, select, thread_index
from ..primitives.sequences import Span
from ..primitives.tile import Tile
from .plan import KvCacheVariant

THREADS = 128
# Eight threads share up to eight rows. Each looks up one, and copies a chunk of each panel of all.
_ROWS_AT_ONCE = THREADS // 8


@dataclass(frozen=True)
class CacheLoader:
    """Whatever lies past the run, or in a page that does not exist, reads as 0."""

    variant: KvCacheVariant
    cache: KvCache
    keys: Span
    head: Int32
    run: Interval
    policy: Int64  # of the L2 cache
    slot: cute.Tensor  # of this thread's key of the next tile: fetched a step ahead of its use

    @staticmethod
    def open(
        variant: KvCacheVariant,
        cache: KvCache,
        keys: Span,
        head: Int32,
        run: Interval,
        evicts_first: Boolean,
    ) -> "CacheLoader":
        policy = select(evicts_first, _l2_policy("evict_first"), _l2_policy("evict_normal"))
        loader = CacheLoader(variant, cache, keys, head, run, policy, registers(2, Int32))
        loader._look_up(Int32(0))
        for step in range(variant.stages - 1):
            loader._load(Int32(step))
        return loader

    def take(self, step: Int32) -> tuple[Tile, Tile]:
        """Wait for a step's K and V, and refill the buffers of the step before."""
        async_copy.wait(pending=self.variant.stages - 2)
        self._load(step + (self.variant.stages - 1))
        return self._tile("k", step), self._tile("v", step)

    @cute.jit
    def _load(self, step: Int32) -> None:
        if self.run.lo + step * self.variant.keys < self.run.hi:
            self._copy(self._tile("k", step), self.cache.k, step)
            self._copy(self._tile("v", step), self.cache.v, step)
            self._look_up(step + 1)
        async_copy.commit()

    def _look_up(self, step: Int32) -> None:
        self.slot[0], self.slot[1] = self.cache.slot(self.keys, self._own_key(step))

    def _copy(self, target: Tile, tensor: cute.Tensor, step: Int32) -> None:
        slot, has_key = CacheSlot(self.slot[0], self.slot[1]), self._own_key(step) < self.run.hi
        own = self.cache.address(tensor, slot, self.head, has_key)
        for i in range(self.variant.keys // _ROWS_AT_ONCE):
            start = Int64(cute.arch.shuffle_sync(own, (lane_index() & ~7) + i))
            rows = target.view(row=i * _ROWS_AT_ONCE)
            async_copy.load_row(rows, thread_index() >> 3, start, tensor.shape[3], self.policy)

    def _own_key(self, step: Int32) -> Int32:
        turn = thread_index() & (self.variant.keys // _ROWS_AT_ONCE - 1)
        return self.run.lo + step * self.variant.keys + turn * _ROWS_AT_ONCE + (thread_index() >> 3)

    def _tile(self, name: str, step: Int32) -> Tile:
        address = Channel.of(self.variant.memory, name, readers=0).buffer(step)
        fields = (address, self.variant.keys, self.cache.k.element_type)
        if self.variant.features.fp8_kv:
            return WideningTile(*fields, native=self.variant.native_fp8)
        return Tile(*fields)


def _l2_policy(priority: str) -> Int64:
    return ptx(f"createpolicy.fractional.L2::{priority}.b64 {{$w0}};", results=(Int64,))
