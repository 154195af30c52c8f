"""The forward kernel: a scheduler, a producer, an MMA warp, and a softmax warp a fragment."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from fa_sm100._toolkit.attention.forward_loads import (
    ForwardLoads,
    ForwardSources,
    kv_channel,
    producer_warps,
)
from fa_sm100._toolkit.attention.forward_pass import ForwardPass, ForwardWork, QueryFragment
from fa_sm100._toolkit.attention.inputs import AttentionInputs
from fa_sm100._toolkit.primitives import fragment, warp_roles
from fa_sm100._toolkit.primitives.branches import keep_branch
from fa_sm100._toolkit.primitives.channel import Channel
from fa_sm100._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm100._toolkit.primitives.memory import registers
from fa_sm100._toolkit.primitives.scalar import divide, warp_index
from fa_sm100._toolkit.primitives.tile import Tile, Transposed
from fa_sm100._toolkit.primitives.warp_roles import WorkQueue
from fa_sm100.softmax import PairedSoftmax
from fa_sm100.tcgen05 import TensorCore, TmemRegion
from fa_sm100.tmem import FRAGMENTS, MMA_WARP, TmemAllocation, own_fragment
from fa_sm100.variants import LANES, Sm100ForwardVariant

_RESCALED_AT_ONCE = 32  # columns, for which there are registers beside P


def launch(
    core: TensorCore,
    variant: Sm100ForwardVariant,
    inputs: AttentionInputs,
    forward: ForwardPass,
    blocks: Int32,
    stream: Any,
) -> None:
    attention_forward(core, variant, ForwardSources.of(variant, inputs), forward).launch(
        grid=blocks,
        block=warp_roles.THREADS + 32 * FRAGMENTS * variant.tiles,
        smem=variant.memory.size,
        min_blocks_per_mp=1,
        use_pdl=True,
        stream=stream,
    )


@cute.kernel
def attention_forward(
    core: TensorCore,
    variant: Constexpr[Sm100ForwardVariant],
    sources: ForwardSources,
    forward: ForwardPass,
) -> None:
    block = Sm100ForwardBlock.of(variant, sources, forward)
    users = FRAGMENTS * variant.tiles
    tmem = TmemAllocation.allocate(core, variant.memory, variant.columns, users, block.channels)
    producer_registers, consumer_registers = variant.registers
    warp = warp_index()
    if warp < warp_roles.WARPS:
        cute.arch.setmaxregister_decrease(producer_registers)
        if warp == warp_roles.SCHEDULER_WARP:
            cute.arch.griddepcontrol_wait()  # the other warps wait for this one
            block.queue.fill(forward, block.load_queries)
        block.run_producers(warp)
        if warp == MMA_WARP:
            block.queue.drain(ForwardMmaWarp(block, tmem).issue)
            tmem.free()
    else:
        cute.arch.setmaxregister_increase(consumer_registers)
        warpgroup = (warp >> 2) - 1
        block.queue.drain(
            SoftmaxWarp(block, tmem, warpgroup >> 1, own_fragment(warpgroup & 1)).attend
        )
        tmem.leave()


@dataclass(frozen=True)
class Sm100ForwardBlock(ForwardLoads):
    variant: Sm100ForwardVariant

    @staticmethod
    def of(
        variant: Sm100ForwardVariant, sources: ForwardSources, forward: ForwardPass
    ) -> "Sm100ForwardBlock":
        readers = FRAGMENTS * variant.tiles + 1 + producer_warps(variant)
        queue = WorkQueue.of(variant.memory, readers, stop=ForwardWork.stop())
        q = Channel.of(variant.memory, "q", readers=1)
        k, v = (kv_channel(variant, name, readers=1) for name in "kv")
        return Sm100ForwardBlock(variant, sources, forward, queue, variant.q_stages == 1, q, k, v)

    @property
    def channels(self) -> tuple[Channel, ...]:
        tiles = range(self.variant.tiles)
        signals = (*map(self.scores, tiles), *map(self.probs, tiles))
        return (self.q, self.k, self.v, *signals, *self.queue.channels)

    def scores(self, tile: Int32 | int) -> Channel:
        both = Channel.of(self.variant.memory, "scores", readers=FRAGMENTS)
        return both.part(tile, self.variant.tiles)

    def probs(self, tile: Int32 | int) -> Channel:
        """Its release also says that the tile's output is at rest."""
        both = Channel.of(self.variant.memory, "probs", readers=1, writers=FRAGMENTS)
        return both.part(tile, self.variant.tiles)


@dataclass(frozen=True)
class ForwardMmaWarp:
    block: Sm100ForwardBlock
    tmem: TmemAllocation

    @cute.jit
    def issue(self, work: ForwardWork, tile_index: Int32, first: Int32) -> None:
        """A step's scores go ahead of the product with the values of the step before."""
        block, tiles = self.block, self.block.variant.tiles
        q = block.tile(block.q.wait(tile_index), block.variant.rows)
        # Unrolled over the tiles, it would keep all the descriptors of Q in registers, and spill.
        for number in cutlass.range((work.steps + 1) * tiles, unroll=1):
            step, tile = divide(number, tiles)
            item, is_last = first + step, tile == tiles - 1
            if step < work.steps:
                self._score(q, tile, item)
                if is_last:
                    self.tmem.core.commit(block.k.empty(item))
                if is_last & (step == work.steps - 1):
                    self.tmem.core.commit(block.q.empty(tile_index))
            if step > 0:
                self._add_values(tile, item - 1, step > 1)
                if is_last:
                    self.tmem.core.commit(block.v.empty(item - 1))

    def _score(self, q: Tile, tile: Int32, item: Int32) -> None:
        block, core, variant = self.block, self.tmem.core, self.block.variant
        k = block.tile(block.k.wait(item), variant.keys)
        if variant.shares_scores:  # it is free once the other tile has read its own
            block.scores(variant.tiles - 1 - tile).acquire(item + tile)
        else:
            block.scores(tile).acquire(item)
        scores = self.tmem.region("scores", tile)
        core.multiply(scores, q.view(row=tile * LANES), k, variant.features.head_dim)
        core.commit(block.scores(tile).full(item))

    def _add_values(self, tile: Int32, item: Int32, accumulate: Boolean) -> None:
        block, core, keys = self.block, self.tmem.core, self.block.variant.keys
        values = Transposed(block.tile(block.v.wait(item), keys))
        block.probs(tile).wait(item)
        output, probs = (self.tmem.region(name, tile) for name in ("output", "probs"))
        core.multiply(output, probs, values, keys, accumulate)
        core.commit(block.probs(tile).empty(item))


@dataclass(frozen=True)
class SoftmaxWarp:
    block: Sm100ForwardBlock
    tmem: TmemAllocation
    tile: Int32
    index: Int32  # of this warp's fragment in the tile

    @cute.jit
    def attend(self, work: ForwardWork, tile_index: Int32, first: Int32) -> None:
        forward, variant = self.block.forward, self.block.variant
        rows = forward.rows(work, FRAGMENTS * self.tile + self.index)
        softmax = PairedSoftmax.start(self.tmem.core, rows.softmax, variant.features)
        for step in cutlass.range(work.steps, unroll=1):
            self._step(softmax, *forward.at_step(work, rows, step), first + step, step > 0)
        factors = forward.store_lse(work, rows)
        output = fragment.accumulator(variant.features.head_dim_v)
        self.block.probs(self.tile).acquire(first + work.steps)
        # The next tile cannot overwrite it: its first product waits for this warp's P.
        self.tmem.core.load(self._own("output", self.tile), output)
        forward.store_out(work, rows, output, factors)

    def _step(
        self,
        softmax: PairedSoftmax,
        rows: QueryFragment,
        first_key: Int32,
        item: Int32,
        has_output: Boolean,
    ) -> None:
        block, core, keys = self.block, self.tmem.core, self.block.variant.keys
        scores = fragment.accumulator(keys)
        probs = registers(keys // 2, block.forward.out.element_type)

        block.scores(self.tile).wait(item)
        core.load(self._own("scores", self.tile), scores)
        block.scores(self.tile).release(item)
        rows.cap_and_mask(scores, first_key)
        may_have_moved = softmax.step(scores)
        rows.drop(scores, first_key)
        fragment.narrow(scores, probs)
        block.probs(self.tile).acquire(item)
        core.store(self._own("probs", self.tile), probs)
        self._rescale(rows, may_have_moved, has_output)
        block.probs(self.tile).publish(item)

    @cute.jit
    def _rescale(self, rows: QueryFragment, may_have_moved: Boolean, has_output: Boolean) -> None:
        """`row_max` seldom moves, so the output seldom leaves tensor memory."""
        if may_have_moved:
            keep_branch()
            if has_output & rows.softmax.needs_rescale():
                self._scale_output([rows.softmax.correction[half] for half in range(2)])

    def _scale_output(self, factors: list[Float32]) -> None:
        for column in range(0, self.block.variant.features.head_dim_v, _RESCALED_AT_ONCE):
            region = self._own("output", self.tile).part(column, _RESCALED_AT_ONCE)
            part = fragment.accumulator(_RESCALED_AT_ONCE)
            self.tmem.core.load(region, part)
            fragment.scale_rows(part, factors)
            self.tmem.core.store(region, part)

    def _own(self, name: str, tile: Int32) -> TmemRegion:
        return self.tmem.region(name, tile).moved(lanes=FRAGMENT_ROWS * self.index)
