"""Keeps a warp's place in shared memory, for kernels whose accumulators fill the registers.

The compiler would work out every address before a loop, and then spill them. It cannot do that with
values that are read back inside the loop.
"""

from collections.abc import Sequence

from cutlass import Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import load, store_if
from fa_linear._toolkit.primitives.scalar import lane_index, thread_index
from fa_linear.delta.kernels.variants import PARKING_BYTES


def park(lot: Int32, values: Sequence[Int32]) -> None:
    """The values are the same for the whole warp."""
    assert 4 * len(values) <= PARKING_BYTES
    for i, value in enumerate(values):
        store_if(lane_index() == 0, _own(lot) + 4 * i, [Int32(value)])
    cute.arch.sync_threads()


def recall(lot: Int32, count: int) -> list[Int32]:
    return [load(_own(lot) + 4 * i, Int32)[0] for i in range(count)]


def anchored(tensor: cute.Tensor, zero: Int32) -> cute.Tensor:
    """The same tensor. With a recalled 0 in its row stride, multiples of that stay in the loop."""
    batch, row, *rest = tensor.stride
    layout = cute.make_layout(tensor.shape, stride=(batch, Int64(row) + Int64(zero), *rest))
    return cute.make_tensor(tensor.iterator, layout)


def _own(lot: Int32) -> Int32:
    return lot + (thread_index() >> 5) * PARKING_BYTES
