"""The forward kernel: a block for each query tile, with the queries in registers throughout."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_sm120._toolkit.attention.features import SCATTERED
from fa_sm120._toolkit.attention.forward_pass import ForwardPass, ForwardWork, QueryFragment
from fa_sm120._toolkit.attention.inputs import AttentionInputs
from fa_sm120._toolkit.attention.kv_sources import kv_sources
from fa_sm120._toolkit.primitives import fragment, mma
from fa_sm120._toolkit.primitives.memory import registers
from fa_sm120._toolkit.primitives.scalar import warp_index
from fa_sm120._toolkit.primitives.tile import Transposed
from fa_sm120.kv_loaders import AsyncCopyKvLoader, K, KvLoader, TmaKvLoader, V
from fa_sm120.variants import THREADS, Sm120ForwardVariant


def launch(
    variant: Sm120ForwardVariant,
    inputs: AttentionInputs,
    forward: ForwardPass,
    _: Int32,
    stream: Any,
) -> None:
    sources = (inputs.k, inputs.v)
    if variant.tma or variant.features.kv_source:
        sources = tuple(kv_sources(variant, inputs, variant.tma))
    attention_forward(variant, inputs.q, sources, forward).launch(
        grid=forward.scheduler.most(),
        block=THREADS,
        smem=variant.memory.size,
        min_blocks_per_mp=variant.blocks,
        preferred_smem_carveout=100,  # or the DSL would ask a driver for it while compiling
        stream=stream,
    )


@cute.kernel
def attention_forward(
    variant: Constexpr[Sm120ForwardVariant], q: cute.Tensor, sources: Any, forward: ForwardPass
) -> None:
    number = cute.arch.block_idx()[0]
    if number < forward.scheduler.size():
        work = forward.describe(number)
        loader = _open_loader(variant, sources, forward, work)
        span, rows = work.queries, forward.rows(work, warp_index())
        queries = fragment.load_rows(q, span.batch, span.start + rows.first, rows.head, span.end)
        output = fragment.accumulator(variant.features.head_dim_v, 0.0)
        own = loader.own_steps()
        loader.pass_over(Int32(0), own.lo)
        for step in cutlass.range(own.lo, own.hi, unroll=1):
            _attend(loader, step, rows, queries, output)
        loader.pass_over(own.hi, work.steps)
        forward.store_out(work, rows, output, forward.store_lse(work, rows))


def _open_loader(
    variant: Sm120ForwardVariant, sources: Any, forward: ForwardPass, work: ForwardWork
) -> KvLoader:
    tma = variant.tma and variant.features.kv_source != SCATTERED
    kind = TmaKvLoader if tma else AsyncCopyKvLoader
    loader = kind(variant, sources, forward, work, forward.out.element_type)
    loader.open()
    return loader


def _attend(
    loader: KvLoader, step: Int32, rows: QueryFragment, queries: cute.Tensor, output: cute.Tensor
) -> None:
    keys = loader.variant.keys
    scores, probs = fragment.accumulator(keys), registers(keys // 2, loader.dtype)

    mma.multiply([scores], [queries], loader.take(K, step), loader.variant.features.head_dim)
    loader.release(K, step)
    rows, first_key = loader.forward.at_step(loader.work, rows, step)
    rows.cap_and_mask(scores, first_key)
    factor = rows.softmax.update_row_max(scores)
    rows.softmax.rescale(output)
    if loader.variant.interleaves:
        loader.take(V, step)
    rows.exponentiate(scores, factor, first_key)
    fragment.narrow(scores, probs)
    values = loader.tile(V, step) if loader.variant.interleaves else loader.take(V, step)
    mma.multiply([output], [probs], Transposed(values), keys, accumulate=True)
    loader.release(V, step)
