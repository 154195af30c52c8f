"""While a call is planned, memory would idle. So the keys to be read first are fetched to L2.

Which those are is a guess, which is right where the requests have one length.
"""

from dataclasses import dataclass

from cutlass import Constexpr, Int32, Int64, cute

from ..primitives.memory import address_of
from ..primitives.scalar import ceil_div, clamp, divide, larger, ptx, smaller, thread_index
from .call import CacheSlot, KvCache
from .split_planner import SplitPlanner

LINE_BYTES = 128


@dataclass(frozen=True)
class L2Prefetcher:
    cache: KvCache
    lengths: cute.Tensor
    window_left: Int32
    splits: Int32  # of each request, as guessed
    blocks: Int32
    tile_keys: Constexpr[int]

    @staticmethod
    def of(cache: KvCache, planner: SplitPlanner) -> "L2Prefetcher":
        tiles, resident = planner.requests.count * planner.kv_heads, planner.resident_blocks
        splits = clamp(divide(resident, tiles)[0], 1, planner.max_splits)
        blocks = smaller(tiles * splits, resident)
        lengths, window_left = planner.cache_seqlens, planner.window_left
        return L2Prefetcher(cache, lengths, window_left, splits, blocks, planner.tile_keys)

    @cute.jit
    def prefetch_first_keys(self, block: Int32) -> None:
        """A block takes the first tile of one split of one KV head, and a thread one key."""
        rest, head = divide(block, self.cache.k.shape[2])
        request, split = divide(rest, self.splits)
        if (block < self.blocks) & (thread_index() < self.tile_keys):
            length = clamp(self.lengths[request], 0, self.cache.capacity)
            first = larger(length - self.window_left, 0)
            steps = ceil_div(ceil_div(length - first, self.tile_keys), self.splits)
            key = first + split * steps * self.tile_keys + thread_index()
            slot = self.cache.slot(request, key)
            if (key < length) & self.cache.has(slot):
                _fetch(self.cache.k, slot, head)
                _fetch(self.cache.v, slot, head)


def prefetch(address: Int64) -> None:
    ptx("prefetch.global.L2 [{$r0}];", address)


def _fetch(tensor: cute.Tensor, slot: CacheSlot, head: Int32) -> None:
    for offset in range(0, 2 * tensor.shape[3], LINE_BYTES):
        prefetch(address_of(tensor, slot.page, slot.row, head) + offset)
