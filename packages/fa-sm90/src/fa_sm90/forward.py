"""The forward kernel: persistent blocks in which two warps copy and warpgroups compute."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_core.device import roles, strip
from fa_core.device.channel import Channel, open_channels
from fa_core.device.forward_loads import ForwardLoads, Sources
from fa_core.device.forward_pass import ForwardPass, Work
from fa_core.device.inputs import Inputs
from fa_core.device.memory import registers
from fa_core.device.roles import WorkQueue
from fa_core.device.scalar import warp_index
from fa_core.device.strip import STRIP_ROWS
from fa_core.device.tile import Tile, Transposed
from fa_core.kernels.features import round_up
from fa_sm90 import wgmma
from fa_sm90.variants import ForwardVariant


def launch(
    variant: ForwardVariant, inputs: Inputs, forward: ForwardPass, blocks: Int32, stream: Any
) -> None:
    attention_forward(variant, Sources.of(variant, inputs), forward).launch(
        grid=blocks,
        block=roles.THREADS * (1 + variant.warpgroups),
        smem=variant.memory.size,
        min_blocks_per_mp=1,
        use_pdl=True,
        stream=stream,
    )


@cute.kernel
def attention_forward(
    variant: Constexpr[ForwardVariant], sources: Sources, forward: ForwardPass
) -> None:
    block = Block.of(variant, sources, forward)
    open_channels((block.q, block.k, block.v, *block.queue.channels))
    copying, computing = variant.registers
    warp = warp_index()
    if warp < roles.WARPS:
        cute.arch.setmaxregister_decrease(copying)
        if warp == roles.CLAIMING_WARP:
            cute.arch.griddepcontrol_wait()  # for the counter and the sequence table
            block.queue.fill(forward, block.load_queries)
        if warp == roles.STREAMING_WARP:
            block.queue.drain(block.stream_keys)
    else:
        cute.arch.setmaxregister_increase(computing)
        block.queue.drain(block.attend)


@dataclass(frozen=True)
class Block(ForwardLoads):
    variant: ForwardVariant

    @staticmethod
    def of(variant: ForwardVariant, sources: Sources, forward: ForwardPass) -> "Block":
        memory, warps = variant.memory, roles.WARPS * variant.warpgroups
        queue = WorkQueue.of(memory, readers=warps + 1, stop=Work.stop())
        channels = (Channel.of(memory, name, readers=warps) for name in ("q", "k", "v"))
        prefetches = variant.q_stages == 1 and not variant.q_in_registers
        return Block(variant, sources, forward, queue, prefetches, *channels)

    @cute.jit
    def attend(self, work: Work, turn: Int32, first: Int32) -> None:
        """One tile. The softmax of a step runs while the step before multiplies its values."""
        features, keys = self.variant.features, self.variant.keys
        warp = warp_index() - roles.WARPS
        rows = self.forward.rows(work, warp)
        scores = strip.accumulator(keys)
        weights = registers(keys // 2, self.forward.out.element_type)
        output = strip.accumulator(features.head_dim_v, 0.0)

        q = self._queries(turn, warp)
        wgmma.multiply(scores, q, self.tile(self.k.wait(first), keys), features.head_dim)
        wgmma.wait()
        self.k.release(first)
        rows.weigh(scores, work.first_key)
        strip.narrow(scores, weights)
        self.v.wait(first)

        for step in cutlass.range(1, work.steps, unroll=1):
            item = first + step
            wgmma.multiply(scores, q, self.tile(self.k.wait(item), keys), features.head_dim)
            wgmma.multiply(output, weights, self._values(item - 1), keys, accumulate=True)
            wgmma.wait(pending=1)
            self.k.release(item)
            rows.weigh(scores, work.first_key + step * keys)
            # This also ends a basic block, or ptxas would hoist the next wait above the softmax.
            self.v.wait(item)
            wgmma.wait()
            self.v.release(item - 1)
            strip.narrow(scores, weights)
            rows.softmax.rescale(output)

        if cutlass.const_expr(not self.variant.q_in_registers):
            self.q.release(turn)
        last = first + work.steps - 1
        wgmma.multiply(output, weights, self._values(last), keys, accumulate=True)
        factors = self.forward.store_lse(work, rows)
        wgmma.wait()
        self.v.release(last)
        self.forward.store_out(work, rows, output, factors)

    def _queries(self, turn: Int32, warp: Int32) -> Tile | cute.Tensor:
        tile = self.tile(self.q.wait(turn), self.variant.rows)
        if not self.variant.q_in_registers:
            return tile.view(row=(warp >> 2) * wgmma.ROWS)
        columns = round_up(self.variant.features.head_dim, 16)
        operand = tile.view(row=warp * STRIP_ROWS).load_strip(columns)
        self.q.release(turn)
        return operand

    def _values(self, item: Int32) -> Transposed:
        return Transposed(self.tile(self.v.buffer(item), self.variant.keys))
