"""A fourth warpgroup adds dK and dV of chosen keys to their sums, from shared memory.

The additions of an item take longer than its products, and block whoever issues them.
"""

from dataclasses import dataclass

from cutlass import Int32, Int64, cute

from fa_sm90._toolkit.primitives import fragment, tma, wgmma
from fa_sm90._toolkit.primitives.channel import Channel
from fa_sm90._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm90._toolkit.primitives.memory import store
from fa_sm90._toolkit.primitives.scalar import smaller, thread_index, warp_index
from fa_sm90._toolkit.primitives.warp_roles import THREADS, WARPS
from fa_sm90.wide_backward.items import KeyItem
from fa_sm90.wide_backward.ring import consumer_index
from fa_sm90.wide_backward.variants import Sm90WideBackwardVariant


@dataclass(frozen=True)
class SumWriter:
    """Each consumer has a buffer, and each thread of the writer sends one row."""

    buffers: Channel
    row_bytes: int
    columns: int

    @staticmethod
    def of(variant: Sm90WideBackwardVariant) -> "SumWriter":
        buffers = Channel.of(variant.gradients_memory, "sums", WARPS // 2, writers=WARPS)
        return SumWriter(buffers, variant.staged_row_bytes, variant.columns)

    @property
    def channels(self) -> tuple[Channel, ...]:
        return tuple(self.buffers.part(consumer, 2) for consumer in range(2))

    def stage(self, number: Int32, gradient: cute.Tensor) -> None:
        channel = self.buffers.part(consumer_index(), 2)
        row = FRAGMENT_ROWS * (warp_index() & 3) + fragment.own_row(0)
        own = channel.acquire(number) + row * self.row_bytes + 4 * fragment.own_column()
        for i in range(0, cute.size(gradient), 2):
            place = 8 * fragment.half(i) * self.row_bytes + 4 * fragment.column(i)
            store(own + place, [gradient[i], gradient[i + 1]])
        tma.make_visible_to_async_readers()
        channel.publish(number)

    @cute.jit
    def send(self, number: Int32, item: KeyItem) -> None:
        channel, row = self.buffers.part((warp_index() >> 1) & 1, 2), thread_index() & (THREADS - 1)
        target = item.target([row])
        columns = smaller(target.dim - item.first_column, self.columns)
        source = channel.wait(number) + (row & (wgmma.ROWS - 1)) * self.row_bytes
        if (target.rows[0] != 0) & (columns > 0) & (item.steps > 0):
            tma.add_floats(target.rows[0] + Int64(4 * item.first_column), source, 4 * columns)
        cute.arch.cp_async_bulk_commit_group()
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        channel.release(number)
