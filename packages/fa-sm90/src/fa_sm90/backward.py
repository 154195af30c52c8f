"""The backward kernel: persistent blocks in which some warps copy and two warpgroups compute."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_sm90._toolkit.attention.backward_loads import Sources
from fa_sm90._toolkit.attention.backward_pass import BackwardPass
from fa_sm90._toolkit.attention.inputs import Inputs
from fa_sm90._toolkit.primitives import roles
from fa_sm90._toolkit.primitives.channel import open_channels
from fa_sm90._toolkit.primitives.scalar import warp_index
from fa_sm90.backward_block import Block, Targets
from fa_sm90.backward_by_keys import ByKeys
from fa_sm90.backward_by_role import KeyGradients, ValueGradients
from fa_sm90.backward_summing import Summing
from fa_sm90.backward_writers import Writer
from fa_sm90.variants import BackwardVariant

_FIRST_WRITING_WARP = 2


def launch(
    variant: BackwardVariant,
    inputs: Inputs,
    dout: cute.Tensor,
    backward: BackwardPass,
    blocks: Int32,
    stream: Any,
) -> None:
    targets = Targets.of(variant, backward) if variant.staged else None
    attention_backward(variant, Sources.of(variant, inputs, dout), targets, backward).launch(
        grid=blocks,
        block=3 * roles.THREADS,
        smem=variant.memory.size,
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def attention_backward(
    variant: Constexpr[BackwardVariant], sources: Sources, targets: Any, backward: BackwardPass
) -> None:
    block = Block.of(variant, sources, targets, backward)
    open_channels(block.channels)
    copying, computing = variant.registers
    warp = warp_index()
    if warp < roles.WARPS:
        cute.arch.setmaxregister_decrease(copying)
        if warp == roles.CLAIMING_WARP:
            block.queue.fill(backward, block.load_keys)
        if warp == roles.STREAMING_WARP:
            block.queue.drain(block.stream_queries)
        for number in cutlass.range_constexpr(variant.writers):
            if warp == _FIRST_WRITING_WARP + number:
                block.queue.drain(Writer(block, number).write_tile)
                cute.arch.cp_async_bulk_wait_group(0)
    else:
        cute.arch.setmaxregister_increase(computing)
        index = warp - roles.WARPS
        if cutlass.const_expr(variant.splits_keys):
            block.queue.drain(_by_keys(block, index).compute)
        else:
            _compute_by_role(block, index)


def _by_keys(block: Block, index: Int32) -> ByKeys:
    return (Summing if block.variant.sums_dq else ByKeys)(block, index)


@cute.jit
def _compute_by_role(block: Block, index: Int32) -> None:
    if index < roles.WARPS:
        block.queue.drain(ValueGradients(block, index).compute)
    else:
        block.queue.drain(KeyGradients(block, index - roles.WARPS).compute)
