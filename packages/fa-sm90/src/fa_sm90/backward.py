"""The backward kernel: persistent blocks of a scheduler, a producer, writers and two consumers."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_sm90._toolkit.attention.backward_loads import BackwardSources
from fa_sm90._toolkit.attention.backward_pass import BackwardPass
from fa_sm90._toolkit.attention.inputs import AttentionInputs
from fa_sm90._toolkit.primitives import warp_roles
from fa_sm90._toolkit.primitives.channel import open_channels
from fa_sm90._toolkit.primitives.scalar import warp_index
from fa_sm90._toolkit.primitives.tma import MatrixSource
from fa_sm90.backward_block import GradientTargets, Sm90BackwardBlock
from fa_sm90.backward_by_keys import KeySplitConsumer
from fa_sm90.backward_by_role import DkConsumer, DvConsumer
from fa_sm90.backward_summing import DqSummingConsumer
from fa_sm90.backward_writers import GradientWriter
from fa_sm90.variants import Sm90BackwardVariant

_FIRST_WRITING_WARP = 2


def launch(
    variant: Sm90BackwardVariant,
    inputs: AttentionInputs,
    dout: cute.Tensor,
    backward: BackwardPass,
    blocks: Int32,
    stream: Any,
) -> None:
    targets = GradientTargets.of(variant, backward) if variant.staged else None
    bias = (
        MatrixSource.of(backward.modifiers.given.bias, variant.rows)
        if variant.bias_stages
        else None
    )
    attention_backward(
        variant, BackwardSources.of(variant, inputs, dout), bias, targets, backward
    ).launch(
        grid=blocks,
        block=3 * warp_roles.THREADS,
        smem=variant.memory.size,
        min_blocks_per_mp=1,
        use_pdl=True,
        stream=stream,
    )


@cute.kernel
def attention_backward(
    variant: Constexpr[Sm90BackwardVariant],
    sources: BackwardSources,
    bias: Any,
    targets: Any,
    backward: BackwardPass,
) -> None:
    block = Sm90BackwardBlock.of(variant, sources, bias, targets, backward)
    open_channels(block.channels)
    producer_registers, consumer_registers = variant.registers
    warp = warp_index()
    if warp < warp_roles.WARPS:
        cute.arch.setmaxregister_decrease(producer_registers)
        if warp == warp_roles.SCHEDULER_WARP:
            cute.arch.griddepcontrol_wait()  # the other warps wait for this one
            block.queue.fill(backward, block.load_keys)
        if warp == warp_roles.PRODUCER_WARP:
            block.queue.drain(block.produce_queries)
        for number in cutlass.range_constexpr(variant.writers):
            if warp == _FIRST_WRITING_WARP + number:
                block.queue.drain(GradientWriter(block, number).write_tile)
                cute.arch.cp_async_bulk_wait_group(0)
    else:
        cute.arch.setmaxregister_increase(consumer_registers)
        index = warp - warp_roles.WARPS
        if cutlass.const_expr(variant.splits_keys):
            block.queue.drain(_by_keys(block, index).compute)
        else:
            _compute_by_role(block, index)


def _by_keys(block: Sm90BackwardBlock, index: Int32) -> KeySplitConsumer:
    return (DqSummingConsumer if block.variant.sums_dq else KeySplitConsumer)(block, index)


@cute.jit
def _compute_by_role(block: Sm90BackwardBlock, index: Int32) -> None:
    if index < warp_roles.WARPS:
        block.queue.drain(DvConsumer(block, index).compute)
    else:
        block.queue.drain(DkConsumer(block, index - warp_roles.WARPS).compute)
