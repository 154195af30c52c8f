"""Prefix sums and maxima over a block of `THREADS` threads."""

from collections.abc import Callable

from cutlass import Int32, cute

from .memory import load, shared_base, store_if
from .scalar import lane_index, select, thread_index

_WARPS = 16
THREADS = 32 * _WARPS
SHARED_BYTES = 4 * _WARPS


def exclusive(
    value: Int32, carry: Int32, combine: Callable[[Int32, Int32], Int32]
) -> tuple[Int32, Int32]:
    """Exclusive scan and total over the block, for an operation whose identity is 0."""
    lane, warp = lane_index(), thread_index() >> 5

    def from_lower_lane(own: Int32, distance: int) -> Int32:
        lower = Int32(cute.arch.shuffle_sync(own, (lane - distance) & 31))
        return select(lane >= distance, lower, 0)

    for distance in (1, 2, 4, 8, 16):
        value = combine(value, from_lower_lane(value, distance))
    store_if(lane == 31, shared_base() + 4 * warp, [value])
    cute.arch.sync_threads()
    before, total = combine(carry, from_lower_lane(value, 1)), carry
    for other in range(_WARPS):
        (part,) = load(shared_base() + 4 * other, Int32)
        before, total = combine(before, select(other < warp, part, 0)), combine(total, part)
    cute.arch.sync_threads()
    return before, total
