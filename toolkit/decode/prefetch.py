"""While a call is planned, memory would idle. So the keys to be read first are fetched to L2.

Which those are is a guess, which is right where the requests have one length.
"""

from dataclasses import dataclass

from cutlass import Int32, Int64, cute

from ..attention.kv_cache import CacheSlot, KvCache
from ..primitives.memory import address_of
from ..primitives.scalar import ceil_div, clamp, divide, larger, ptx, smaller, thread_index
from ..primitives.sequences import Span
from .split_planner import SplitPlanner

LINE_BYTES = 128


@dataclass(frozen=True)
class L2Prefetcher:
    cache: KvCache
    planner: SplitPlanner
    splits: Int32  # of each request, as guessed
    blocks: Int32

    @staticmethod
    def of(cache: KvCache, planner: SplitPlanner) -> "L2Prefetcher":
        tiles, resident = planner.requests.count * planner.kv_heads, planner.limits.resident_blocks
        splits = clamp(divide(resident, tiles)[0], 1, planner.limits.max_splits)
        return L2Prefetcher(cache, planner, splits, smaller(tiles * splits, resident))

    @cute.jit
    def prefetch_first_keys(self, block: Int32) -> None:
        """A block takes the first tile of one split of one KV head, and a thread one key."""
        rest, head = divide(block, self.cache.k.shape[2])
        request, split = divide(rest, self.splits)
        tile_keys = self.planner.tile_keys
        if (block < self.blocks) & (thread_index() < tile_keys):
            length = self.planner.length(request)
            first = larger(length - self.planner.window_left, 0)
            steps = ceil_div(ceil_div(length - first, tile_keys), self.splits)
            key = first + split * steps * tile_keys + thread_index()
            slot = self.cache.slot(Span(request, Int32(0), length), key)
            if (key < length) & self.cache.has(slot):
                _fetch(self.cache.k, slot, head)
                _fetch(self.cache.v, slot, head)


def prefetch(address: Int64) -> None:
    ptx("prefetch.global.L2 [{$r0}];", address)


def _fetch(tensor: cute.Tensor, slot: CacheSlot, head: Int32) -> None:
    for offset in range(0, 2 * tensor.shape[3], LINE_BYTES):
        prefetch(address_of(tensor, slot.page, slot.row, head) + offset)
