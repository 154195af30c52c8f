"""The portable forward. Two warps share a fragment of rows, and each keeps half of Q and of out.

They add up their partial scores through shared memory, and then both take the same softmax.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from ..attention.forward_pass import QueryFragment
from ..decode.attend import DecodePass
from ..decode.split_planner import SplitPlanner
from ..primitives import fragment
from ..primitives.dependent_launch import follow_previous_kernel
from ..primitives.memory import load, registers, shared_base, store
from ..primitives.scalar import thread_index, warp_index
from ..primitives.shared_memory import PANEL_COLUMNS
from ..primitives.tile import Tile
from .columns import ColumnShare
from .forward_pass import WideForwardPass, WideWork
from .stream import TileStream
from .variants import THREADS, WideForwardVariant

_WIDTH = PANEL_COLUMNS // 2


def launch(
    variant: WideForwardVariant, attention: DecodePass, planner: SplitPlanner, stream: Any
) -> None:
    attention_wide_forward(variant, WideForwardPass(attention, variant.keys)).launch(
        grid=planner.limits.blocks,
        block=THREADS,
        smem=variant.memory.size,
        min_blocks_per_mp=1,
        use_pdl=variant.overlaps_launches,
        stream=stream,
    )


@cute.kernel
def attention_wide_forward(
    variant: Constexpr[WideForwardVariant], forward: WideForwardPass
) -> None:
    follow_previous_kernel(variant.overlaps_launches)
    first, end, _ = forward.attention.items_of_block()
    for number in cutlass.range(first, end, cute.arch.grid_dim()[0], unroll=1):
        _attend(variant, forward, forward.describe(number, warp_index() >> 1))
        cute.arch.sync_threads()  # before the next item refills the buffers


@cute.jit
def _attend(
    variant: Constexpr[WideForwardVariant], forward: WideForwardPass, work: WideWork
) -> None:
    cache = forward.attention.cache
    stream = TileStream.open(variant, work.keys, cache.k, cache.v)
    own = HalfFragment.start(variant, forward, work)
    has_rows = forward.attention.owns_rows(work.item)
    for step in cutlass.range(work.steps, unroll=1):
        k, v = stream.take(step)
        if has_rows:
            own.add(k, v, *forward.at_step(work, own.rows, step))
    factors, lses = own.rows.softmax.finish()
    fragment.scale_rows(own.output, factors)
    forward.store_out(forward.targets(work), own.share, own.output)
    if (warp_index() & 1) == 0:
        forward.store_lse(work, own.rows.softmax, lses)


@dataclass(frozen=True)
class HalfFragment:
    variant: WideForwardVariant
    share: ColumnShare
    rows: QueryFragment
    queries: cute.Tensor
    output: cute.Tensor

    @staticmethod
    def start(
        variant: WideForwardVariant, forward: WideForwardPass, work: WideWork
    ) -> "HalfFragment":
        features, share = variant.features, ColumnShare(_WIDTH * (warp_index() & 1), _WIDTH)
        starts = [forward.query_row(work, fragment.own_row(half)) for half in range(2)]
        queries = share.load(starts, features.head_dim, forward.attention.q.element_type)
        rows, output = forward.attention.rows(work.item), share.accumulator(features.head_dim_v)
        return HalfFragment(variant, share, rows, queries, output)

    def add(self, k: Tile, v: Tile, rows: QueryFragment, first_key: Int32) -> None:
        features, probs = self.variant.features, registers(k.rows // 2, k.dtype)
        scores = self.share.partial_scores(self.queries, k, features.head_dim)
        self._add_other_half(scores)
        rows.softmax_step(scores, first_key)
        rows.softmax.rescale(self.output)
        fragment.narrow(scores, probs)
        self.share.accumulate(self.output, probs, v, features.head_dim_v)

    def _add_other_half(self, scores: cute.Tensor) -> None:
        """The block's barrier in the next step lets the buffer be written again."""
        buffer = shared_base() + self.variant.memory.buffers["partial_scores"]
        own, other = (buffer + 16 * thread for thread in (thread_index(), thread_index() ^ 32))
        quartets = range(0, cute.size(scores), 4)
        for first in quartets:
            store(own + 4 * THREADS * first, [scores[first + i] for i in range(4)])
        cute.arch.barrier(barrier_id=1 + (warp_index() >> 1), number_of_threads=64)
        for first in quartets:
            for i, score in enumerate(load(other + 4 * THREADS * first, Float32, 4)):
                scores[first + i] += score
