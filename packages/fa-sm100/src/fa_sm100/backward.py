"""The backward kernel: a scheduler, a producer, an MMA warp, eight warps that turn scores into P
and dS, and four that reduce dQ.
"""

from typing import Any

from cutlass import Constexpr, Int32, cute

from fa_sm100._toolkit.attention.backward_loads import BackwardSources
from fa_sm100._toolkit.attention.backward_pass import BackwardPass
from fa_sm100._toolkit.attention.inputs import AttentionInputs
from fa_sm100._toolkit.primitives import warp_roles
from fa_sm100._toolkit.primitives.scalar import warp_index
from fa_sm100.backward_block import TMEM_USERS, Sm100BackwardBlock
from fa_sm100.backward_dq import DqReduceWarp
from fa_sm100.backward_products import BackwardMmaWarp
from fa_sm100.backward_scores import ScoreGradientWarp
from fa_sm100.tcgen05 import TensorCore
from fa_sm100.tmem import FRAGMENTS, MMA_WARP, TmemAllocation, own_fragment
from fa_sm100.variants import Sm100BackwardVariant

_REGISTERS_AT_LAUNCH = 128


def launch(
    core: TensorCore,
    variant: Sm100BackwardVariant,
    inputs: AttentionInputs,
    dout: cute.Tensor,
    backward: BackwardPass,
    blocks: Int32,
    stream: Any,
) -> None:
    attention_backward(core, variant, BackwardSources.of(variant, inputs, dout), backward).launch(
        grid=blocks,
        block=warp_roles.THREADS + 32 * TMEM_USERS,
        smem=variant.memory.size,
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def attention_backward(
    core: TensorCore,
    variant: Constexpr[Sm100BackwardVariant],
    sources: BackwardSources,
    backward: BackwardPass,
) -> None:
    block = Sm100BackwardBlock.of(variant, sources, backward)
    tmem = TmemAllocation.allocate(
        core, variant.memory, variant.columns, TMEM_USERS, block.channels
    )
    producer_registers, score_registers, dq_registers = variant.registers
    warp = warp_index()
    if warp < warp_roles.WARPS:
        cute.arch.setmaxregister_decrease(producer_registers)
        if warp == warp_roles.SCHEDULER_WARP:
            block.queue.fill(backward, block.load_keys)
        if warp == warp_roles.PRODUCER_WARP:
            block.queue.drain(block.produce_passes)
        if warp == MMA_WARP:
            block.queue.drain(BackwardMmaWarp(block, tmem).issue)
            tmem.free()
    else:
        if warp < warp_roles.WARPS + FRAGMENTS:
            cute.arch.setmaxregister_increase(score_registers)
            block.queue.drain(ScoreGradientWarp(block, tmem, own_fragment((warp >> 2) - 1)).compute)
        else:
            _set_registers(dq_registers)
            DqReduceWarp(block, tmem).run()
        tmem.leave()


def _set_registers(count: int) -> None:
    if count > _REGISTERS_AT_LAUNCH:
        cute.arch.setmaxregister_increase(count)
    else:
        cute.arch.setmaxregister_decrease(count)
