"""What the warps of a backward block share, and the work of those that add dQ to its sums."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from fa_core.device import tma
from fa_core.device.backward_loads import BackwardLoads, Sources
from fa_core.device.backward_pass import BackwardPass, Turn, Work
from fa_core.device.channel import Channel
from fa_core.device.gradient_workspace import octets_within
from fa_core.device.roles import WARPS, WorkQueue
from fa_core.device.scalar import lane_index
from fa_core.kernels.workspace import OCTET_BYTES
from fa_sm90.variants import BackwardVariant


@dataclass(frozen=True)
class Block(BackwardLoads):
    variant: BackwardVariant
    slopes: Channel
    dscores: Channel

    @staticmethod
    def of(variant: BackwardVariant, sources: Sources, backward: BackwardPass) -> "Block":
        memory, both = variant.memory, 2 * WARPS
        return Block(
            variant,
            sources,
            backward,
            WorkQueue.of(memory, readers=both + 3, stop=Work.stop()),
            slopes=Channel.of(memory, "slopes", readers=WARPS, writers=WARPS),
            dscores=Channel.of(memory, "dscores", both, both if variant.splits_keys else WARPS),
            **{name: Channel.of(memory, name, both) for name in ("k", "v", "q", "record", "dout")},
        )

    @property
    def channels(self) -> tuple[Channel, ...]:
        operands = (self.k, self.v, self.q, self.dout, self.slopes, self.dscores)
        return (*operands, self.dq(0), self.dq(1), *self.queue.channels)

    def dq(self, warpgroup: Int32 | int) -> Channel:
        return Channel.of(self.variant.memory, "dq", readers=1, writers=WARPS).part(warpgroup, 2)


@dataclass(frozen=True)
class Adder:
    """The warp that adds one warpgroup's blocks of dQ to their sums in global memory."""

    block: Block
    warpgroup: int

    @cute.jit
    def add_tile(self, work: Work, turn: Int32, first: Int32) -> None:
        for index in cutlass.range(work.steps, unroll=1):
            self._add_step(work, index, first + index)

    def _add_step(self, work: Work, index: Int32, item: Int32) -> None:
        variant, backward = self.block.variant, self.block.backward
        channel, step = self.block.dq(self.warpgroup), backward.step(work, index)
        adds = lane_index() == 0
        if variant.deterministic:
            turn = backward.turn(work, step, self.warpgroup)
            adds = adds & turn.exists
            _wait_for(turn, adds)
        blocks = variant.dq_blocks(self.warpgroup)
        for number, (panel, offset) in enumerate(blocks):
            source = channel.wait(item * len(blocks) + number)
            row = step.first_row + offset
            size = OCTET_BYTES * octets_within(work.queries.length, row, variant.dq_rows)
            target = backward.workspace.sums_of(step.head, panel, work.first_octet + (row >> 3))
            _add(target, source, size, adds & (size > 0))
            channel.release(item * len(blocks) + number)
        if variant.deterministic:
            _pass_on(turn, adds)


@cute.jit
def _add(target: Int64, source: Int32, size: Int32, wanted: Any) -> None:
    if wanted:
        tma.make_visible_to_async_readers()
        tma.add_floats(target, source, size)
        cute.arch.cp_async_bulk_commit_group()
        cute.arch.cp_async_bulk_wait_group(0, read=True)


@cute.jit
def _wait_for(turn: Turn, wanted: Any) -> None:
    if wanted:
        turn.wait()
        cute.arch.fence_proxy("async.global")
    cute.arch.sync_warp()


@cute.jit
def _pass_on(turn: Turn, wanted: Any) -> None:
    if wanted:
        cute.arch.cp_async_bulk_wait_group(0)
        cute.arch.fence_proxy("async.global")
        turn.pass_on()
    cute.arch.sync_warp()
