"""What both kernels of the wide backward are: a warpgroup copies rows, and two multiply them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from fa_sm90._toolkit.primitives import async_copy, wgmma
from fa_sm90._toolkit.primitives.channel import Channel, open_channels
from fa_sm90._toolkit.primitives.scalar import lane_index, select, warp_index
from fa_sm90._toolkit.primitives.shared_memory import SharedMemory
from fa_sm90._toolkit.primitives.tile import Tile
from fa_sm90._toolkit.primitives.warp_roles import THREADS, WARPS

BLOCK_THREADS = 3 * THREADS


@dataclass(frozen=True)
class OperandRing:
    channel: Channel

    @staticmethod
    def open(memory: SharedMemory, *others: Channel) -> "OperandRing":
        channel = replace(Channel.of(memory, "operands", 2 * WARPS, WARPS), fenced=True)
        open_channels((channel, *others))
        return OperandRing(channel)

    @cute.jit
    def fill(self, first: Int32, steps: Int32, copy: Callable[[Int32, Int32], None]) -> None:
        """`copy` takes a step and its buffer."""
        for step in cutlass.range(steps, unroll=1):
            copy(step, self.channel.acquire(first + step))
            self.channel.publish_copies(first + step)

    @cute.jit
    def drain(self, first: Int32, steps: Int32, multiply: Callable[[Int32], None]) -> None:
        """`multiply` takes a buffer and starts one product, which overlaps the next wait."""
        for item in cutlass.range(first, first + steps, unroll=1):
            multiply(self.channel.wait(item))
            wgmma.wait(pending=1)
            self.channel.release_if(item > first, item - 1)
        wgmma.wait()
        self.channel.release_if(steps > 0, first + steps - 1)


@cute.jit
def take_roles(
    registers: Constexpr[tuple[int, int]],
    copy: Callable[[], None],
    multiply: Callable[[], None],
    write: Any = None,
) -> None:
    """With `write`, the block has a fourth warpgroup."""
    if warp_index() < WARPS:
        cute.arch.setmaxregister_decrease(registers[0])
        copy()
    elif (write is None) | (warp_index() < 3 * WARPS):
        cute.arch.setmaxregister_increase(registers[1])
        multiply()
    elif cutlass.const_expr(write is not None):
        cute.arch.setmaxregister_decrease(registers[0])
        write()


def consumer_index() -> Int32:
    return (warp_index() >> 2) - 1


def copied_row(count: int) -> Int32:
    """Of a tile with so many rows, the one that this lane looks up for `spread`."""
    share = count // WARPS
    return share * warp_index() + (lane_index() & (share - 1))


def spread(address: Int64, count: int) -> list[Int64]:
    """Of a tile with so many rows, those that this thread helps to copy."""
    return async_copy.spread_rows(address, count // WARPS)


def copy_panel(target: Tile, rows: list[Int64], column: Int32, dim: Int32 | int) -> None:
    """64 columns of rows that have `dim`. A row at address 0 reads as 0."""
    chunk, first = lane_index() & 7, 4 * len(rows) * warp_index() + (lane_index() >> 3)
    is_inside, offset = column + 8 * chunk < dim, Int64(2 * column + 16 * chunk)
    for i, row in enumerate(rows):
        size = select(is_inside & (row != 0), Int32(16), 0)
        async_copy.copy_chunk(target.chunk(first + 4 * i, chunk), row + offset, size)
