"""The backward kernel: a scheduler, a producer, an MMA warp, eight warps that turn scores into P
and dS, and four that reduce dQ. Every result has columns of its own, so no product waits for
another.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, cute

from fa_sm100._toolkit.attention.backward_loads import BackwardLoads, BackwardSources
from fa_sm100._toolkit.attention.backward_pass import (
    BackwardPass,
    BackwardStep,
    BackwardWork,
    FragmentCoords,
)
from fa_sm100._toolkit.attention.inputs import AttentionInputs
from fa_sm100._toolkit.primitives import fragment, tma, warp_roles
from fa_sm100._toolkit.primitives.channel import Channel
from fa_sm100._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm100._toolkit.primitives.scalar import lane_index, warp_index
from fa_sm100._toolkit.primitives.tile import Tile, Transposed
from fa_sm100._toolkit.primitives.warp_roles import WorkQueue
from fa_sm100.score_gradients import paired_dscores, paired_probs
from fa_sm100.tcgen05 import TensorCore, TmemRegion
from fa_sm100.tmem import FRAGMENTS, MMA_WARP, TmemAllocation, own_fragment
from fa_sm100.variants import Sm100BackwardVariant

# Of tensor memory: a warp for each fragment of keys, and those that reduce dQ.
_USERS = FRAGMENTS + warp_roles.WARPS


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
        block=warp_roles.THREADS + 32 * _USERS,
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
    tmem = TmemAllocation.allocate(core, variant.memory, variant.columns, _USERS, block.channels)
    warp = warp_index()
    if warp < warp_roles.WARPS:
        if warp == warp_roles.SCHEDULER_WARP:
            block.queue.fill(backward, block.load_keys)
        if warp == warp_roles.PRODUCER_WARP:
            block.queue.drain(block.produce_queries)
        if warp == MMA_WARP:
            block.queue.drain(BackwardMmaWarp(block, tmem).issue)
            tmem.free()
    else:
        if warp < warp_roles.WARPS + FRAGMENTS:
            block.queue.drain(ScoreGradientWarp(block, tmem, own_fragment((warp >> 2) - 1)).compute)
        else:
            block.queue.drain(DqReduceWarp(block, tmem).add_tile)
        tmem.leave()


@dataclass(frozen=True)
class Sm100BackwardBlock(BackwardLoads):
    variant: Sm100BackwardVariant
    scores: Channel
    dprobs: Channel
    probs: Channel
    dscores: Channel  # in tensor memory for dK, and in shared memory for dQ
    dq: Channel

    @staticmethod
    def of(
        variant: Sm100BackwardVariant, sources: BackwardSources, backward: BackwardPass
    ) -> "Sm100BackwardBlock":
        memory = variant.memory
        return Sm100BackwardBlock(
            variant,
            sources,
            backward,
            WorkQueue.of(memory, readers=_USERS + 2, stop=BackwardWork.stop()),
            dq=Channel.of(memory, "dq", readers=warp_roles.WARPS),
            **{name: Channel.of(memory, name, 1) for name in ("k", "v", "q", "record", "dout")},
            **{name: Channel.of(memory, name, FRAGMENTS) for name in ("scores", "dprobs")},
            **{name: Channel.of(memory, name, 1, FRAGMENTS) for name in ("probs", "dscores")},
        )

    @property
    def channels(self) -> tuple[Channel, ...]:
        results = (self.scores, self.dprobs, self.probs, self.dscores, self.dq)
        return (self.k, self.v, self.q, self.dout, *results, *self.queue.channels)


@dataclass(frozen=True)
class BackwardMmaWarp:
    block: Sm100BackwardBlock
    tmem: TmemAllocation

    @cute.jit
    def issue(self, work: BackwardWork, tile_index: Int32, first: Int32) -> None:
        """A step's S and dP go ahead of the gradients of the step before."""
        block = self.block
        k, v = block.key_tile(block.k.wait(tile_index)), block.key_tile(block.v.wait(tile_index))
        for step in cutlass.range(work.steps + 1, unroll=1):
            if step < work.steps:
                self._score(k, v, first + step)
            if step > 0:
                self._add_gradients(k, first + step - 1, step > 1)
        self.tmem.core.commit(block.k.empty(tile_index))
        self.tmem.core.commit(block.v.empty(tile_index))

    def _score(self, k: Tile, v: Tile, item: Int32) -> None:
        block, core, region = self.block, self.tmem.core, self.tmem.region
        features = block.variant.features

        q = block.query_tile(block.q.wait(item))
        block.scores.acquire(item)
        core.multiply(region("scores"), k, q, features.head_dim)
        core.commit(block.scores.full(item))

        dout = block.query_tile(block.dout.wait(item))
        block.dprobs.acquire(item)
        core.multiply(region("dprobs"), v, dout, features.head_dim_v)
        core.commit(block.dprobs.full(item))

    def _add_gradients(self, k: Tile, item: Int32, accumulate: Boolean) -> None:
        block, core, region = self.block, self.tmem.core, self.tmem.region
        q, dout = (Transposed(block.query_tile(c.buffer(item))) for c in (block.q, block.dout))

        block.probs.wait(item)
        core.multiply(region("dv"), region("probs"), dout, block.variant.rows, accumulate)
        core.commit(block.probs.empty(item))
        core.commit(block.dout.empty(item))

        dscores = block.query_tile(block.dscores.wait(item))
        core.multiply(region("dk"), region("dscores"), q, block.variant.rows, accumulate)
        core.commit(block.q.empty(item))

        block.dq.acquire(item)
        core.multiply(region("dq"), Transposed(k), dscores, block.variant.keys)
        core.commit(block.dq.full(item))
        core.commit(block.dscores.empty(item))


@dataclass(frozen=True)
class ScoreGradientWarp:
    """The warp of one fragment of keys."""

    block: Sm100BackwardBlock
    tmem: TmemAllocation
    index: Int32

    @cute.jit
    def compute(self, work: BackwardWork, tile_index: Int32, first: Int32) -> None:
        backward, features = self.block.backward, self.block.variant.features
        first_key = work.first_key + FRAGMENT_ROWS * self.index
        for step in cutlass.range(work.steps, unroll=1):
            record = self.block.record.buffer(first + step)
            self._step(FragmentCoords(work, step, record, first_key), first + step)
        # This follows the tile's last product. The next tile's dK and dV wait for this warp's P.
        self.block.dscores.acquire(first + work.steps)
        backward.store(work, first_key, None, self._gradient(work, "dv", features.head_dim_v))
        backward.store(work, first_key, self._gradient(work, "dk", features.head_dim), None)

    def _step(self, coords: FragmentCoords, item: Int32) -> None:
        block, core = self.block, self.tmem.core
        scores, dprobs = (fragment.accumulator(block.variant.rows) for _ in range(2))
        step = block.backward.gradients(scores, coords)

        block.q.wait(item)  # for the record, which stays until dK's product has used this dS
        block.scores.wait(item)
        core.load(self._own("scores"), scores)
        block.scores.release(item)
        probs = paired_probs(core, step, scores)
        block.probs.acquire(item)
        core.store(self._own("probs"), probs)
        block.probs.publish(item)

        block.dprobs.wait(item)
        core.load(self._own("dprobs"), dprobs)
        block.dprobs.release(item)
        dscores = paired_dscores(core, step, scores, dprobs)
        shared = block.query_tile(block.dscores.acquire(item))
        core.store(self._own("dscores"), dscores)
        shared.from_column(FRAGMENT_ROWS * self.index).store_transposed(dscores)
        tma.make_visible_to_async_readers()
        block.dscores.publish(item)

    @cute.jit
    def _gradient(
        self, work: BackwardWork, name: Constexpr[str], dim: Constexpr[int]
    ) -> cute.Tensor:
        gradient = fragment.accumulator(dim, 0.0)
        if work.steps > 0:
            self.tmem.core.load(self._own(name), gradient)
        return gradient

    def _own(self, name: str) -> TmemRegion:
        return self.tmem.region(name).moved(lanes=FRAGMENT_ROWS * self.index)


@dataclass(frozen=True)
class DqReduceWarp:
    """A warp that adds 32 head dims of the transposed dQ to their sums in global memory."""

    block: Sm100BackwardBlock
    tmem: TmemAllocation

    @cute.jit
    def add_tile(self, work: BackwardWork, tile_index: Int32, first: Int32) -> None:
        for index in cutlass.range(work.steps, unroll=1):
            self._add_step(work, index, first + index)

    @cute.jit
    def _add_step(self, work: BackwardWork, index: Int32, item: Int32) -> None:
        backward, variant = self.block.backward, self.block.variant
        step = backward.step(work, index)
        fragments = self._take(item)
        if cutlass.const_expr(variant.deterministic):
            semaphore = backward.semaphore(work, index, warp_index() & 3)
            keeps_order = semaphore.exists & (lane_index() == 0)
            if keeps_order:
                semaphore.wait()
            cute.arch.sync_warp()
        # ptxas branches round each predicated addition, so only a sequence's last tile has any.
        if step.first_row + variant.rows <= work.queries.length:
            self._add(work, step, fragments, True)
        else:
            self._add(work, step, fragments, False)
        if cutlass.const_expr(variant.deterministic):
            cute.arch.sync_warp()
            if keeps_order:
                semaphore.release()

    @cute.jit
    def _add(
        self,
        work: BackwardWork,
        step: BackwardStep,
        fragments: list[cute.Tensor],
        is_whole: Constexpr[bool],
    ) -> None:
        backward, dim = self.block.backward, self.block.variant.features.head_dim
        for half in cutlass.range_constexpr(2):
            column = FRAGMENT_ROWS * own_fragment(half)
            if column < dim:
                place = (step.head, step.first_row, column)
                backward.add_dq(work, fragments[half], *place, is_whole=is_whole)

    def _take(self, item: Int32) -> list[cute.Tensor]:
        fragments = [fragment.accumulator(self.block.variant.rows) for _ in range(2)]
        self.block.dq.wait(item)
        for half, dq in enumerate(fragments):
            region = self.tmem.region("dq").moved(lanes=FRAGMENT_ROWS * own_fragment(half))
            self.tmem.core.load(region, dq)
        self.block.dq.release(item)
        return fragments
