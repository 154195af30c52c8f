"""Stashes a warp's indices in shared memory, for kernels whose accumulators fill the registers.

The compiler would work out every address before a loop, and then spill them. It cannot do that with
values that are read back inside the loop.
"""

from collections.abc import Sequence

from cutlass import Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import load, store_if
from fa_linear._toolkit.primitives.scalar import lane_index, thread_index
from fa_linear.delta.kernels.config import STASH_BYTES


def stash(buffer: Int32, values: Sequence[Int32]) -> None:
    """The values are the same for the whole warp."""
    assert 4 * len(values) <= STASH_BYTES
    for i, value in enumerate(values):
        store_if(lane_index() == 0, _own(buffer) + 4 * i, [Int32(value)])
    cute.arch.sync_threads()


def unstash(buffer: Int32, count: int) -> list[Int32]:
    return [load(_own(buffer) + 4 * i, Int32)[0] for i in range(count)]


def anchored(tensor: cute.Tensor, zero: Int32) -> cute.Tensor:
    """The same tensor. With an unstashed 0 in its row stride, its multiples stay in the loop."""
    batch, row, *rest = tensor.stride
    layout = cute.make_layout(tensor.shape, stride=(batch, Int64(row) + Int64(zero), *rest))
    return cute.make_tensor(tensor.iterator, layout)


def _own(buffer: Int32) -> Int32:
    return buffer + (thread_index() >> 5) * STASH_BYTES
