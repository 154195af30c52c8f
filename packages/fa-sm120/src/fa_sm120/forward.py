"""The forward kernel: a block for each query tile, with the queries in registers throughout."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_sm120._toolkit.attention.forward_pass import ForwardPass, Rows, Work
from fa_sm120._toolkit.attention.inputs import Inputs
from fa_sm120._toolkit.primitives import fragment, mma
from fa_sm120._toolkit.primitives.memory import registers
from fa_sm120._toolkit.primitives.scalar import warp_index
from fa_sm120._toolkit.primitives.tile import Transposed
from fa_sm120._toolkit.primitives.tma import RowSource
from fa_sm120.feeds import AsyncCopyFeed, Feed, K, TmaFeed, V
from fa_sm120.variants import THREADS, ForwardVariant


def launch(
    variant: ForwardVariant, inputs: Inputs, forward: ForwardPass, _: Int32, stream: Any
) -> None:
    k, v = inputs.k, inputs.v
    if variant.tma:
        k, v = (RowSource.of(tensor, variant.keys, variant.features.packed) for tensor in (k, v))
    attention_forward(variant, inputs.q, (k, v), forward).launch(
        grid=forward.schedule.most(),
        block=THREADS,
        smem=variant.memory.size,
        min_blocks_per_mp=variant.blocks,
        preferred_smem_carveout=100,  # or the DSL would ask a driver for it while compiling
        stream=stream,
    )


@cute.kernel
def attention_forward(
    variant: Constexpr[ForwardVariant], q: cute.Tensor, sources: Any, forward: ForwardPass
) -> None:
    number = cute.arch.block_idx()[0]
    if number < forward.schedule.size():
        work = forward.describe(number)
        feed = _open_feed(variant, sources, work, q.element_type)
        span, rows = work.queries, forward.rows(work, warp_index())
        queries = fragment.load_rows(q, span.batch, span.start + rows.first, rows.head, span.end)
        output = fragment.accumulator(variant.features.head_dim_v, 0.0)
        for step in cutlass.range(work.steps, unroll=1):
            _attend(feed, step, rows, queries, output)
        forward.store_out(work, rows, output, forward.store_lse(work, rows))


def _open_feed(variant: ForwardVariant, sources: Any, work: Work, dtype: Any) -> Feed:
    feed = (TmaFeed if variant.tma else AsyncCopyFeed)(variant, sources, work, dtype)
    feed.open()
    return feed


def _attend(feed: Feed, step: Int32, rows: Rows, queries: cute.Tensor, output: cute.Tensor) -> None:
    keys = feed.variant.keys
    scores, weights = fragment.accumulator(keys), registers(keys // 2, feed.dtype)

    mma.multiply([scores], [queries], feed.take(K, step), feed.variant.features.head_dim)
    feed.release(K, step)
    first_key = feed.work.first_key + step * keys
    rows.cap_and_mask(scores, first_key)
    factor = rows.softmax.advance(scores)
    rows.softmax.rescale(output)
    if feed.variant.interleaves:
        feed.take(V, step)
    rows.exponentiate(scores, factor, first_key)
    fragment.narrow(scores, weights)
    values = feed.tile(V, step) if feed.variant.interleaves else feed.take(V, step)
    mma.multiply([output], [weights], Transposed(values), keys, accumulate=True)
    feed.release(V, step)
