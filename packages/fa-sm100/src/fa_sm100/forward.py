"""The forward kernel: two warps copy, one issues the products, and each other one has a fragment."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, cute

from fa_sm100._toolkit.attention.forward_loads import ForwardLoads, Sources
from fa_sm100._toolkit.attention.forward_pass import ForwardPass, Rows, Work
from fa_sm100._toolkit.attention.inputs import Inputs
from fa_sm100._toolkit.primitives import fragment, roles
from fa_sm100._toolkit.primitives.channel import Channel
from fa_sm100._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm100._toolkit.primitives.memory import registers
from fa_sm100._toolkit.primitives.roles import WorkQueue
from fa_sm100._toolkit.primitives.scalar import divide, warp_index
from fa_sm100._toolkit.primitives.tile import Tile, Transposed
from fa_sm100.lease import FRAGMENTS, ISSUING_WARP, Lease, own_fragment
from fa_sm100.tcgen05 import Cells, TensorCore
from fa_sm100.variants import LANES, ForwardVariant

_RESCALED_AT_ONCE = 32  # columns, for which there are registers beside the weights


def launch(
    core: TensorCore,
    variant: ForwardVariant,
    inputs: Inputs,
    forward: ForwardPass,
    blocks: Int32,
    stream: Any,
) -> None:
    attention_forward(core, variant, Sources.of(variant, inputs), forward).launch(
        grid=blocks,
        block=roles.THREADS + 32 * FRAGMENTS * variant.tiles,
        smem=variant.memory.size,
        min_blocks_per_mp=1,
        use_pdl=True,
        stream=stream,
    )


@cute.kernel
def attention_forward(
    core: TensorCore, variant: Constexpr[ForwardVariant], sources: Sources, forward: ForwardPass
) -> None:
    block = Block.of(variant, sources, forward)
    users = FRAGMENTS * variant.tiles
    lease = Lease.take(core, variant.memory, variant.columns, users, block.channels)
    copying, computing = variant.registers
    warp = warp_index()
    if warp < roles.WARPS:
        cute.arch.setmaxregister_decrease(copying)
        if warp == roles.CLAIMING_WARP:
            cute.arch.griddepcontrol_wait()  # for the counter and the sequence table
            block.queue.fill(forward, block.load_queries)
        if warp == roles.STREAMING_WARP:
            block.queue.drain(block.stream_keys)
        if warp == ISSUING_WARP:
            block.queue.drain(Issuer(block, lease).issue)
            lease.end()
    else:
        cute.arch.setmaxregister_increase(computing)
        warpgroup = (warp >> 2) - 1
        block.queue.drain(Softmax(block, lease, warpgroup >> 1, own_fragment(warpgroup & 1)).attend)
        lease.leave()


@dataclass(frozen=True)
class Block(ForwardLoads):
    variant: ForwardVariant

    @staticmethod
    def of(variant: ForwardVariant, sources: Sources, forward: ForwardPass) -> "Block":
        memory = variant.memory
        queue = WorkQueue.of(memory, readers=FRAGMENTS * variant.tiles + 2, stop=Work.stop())
        channels = (Channel.of(memory, name, readers=1) for name in ("q", "k", "v"))
        return Block(variant, sources, forward, queue, variant.q_stages == 1, *channels)

    @property
    def channels(self) -> tuple[Channel, ...]:
        tiles = range(self.variant.tiles)
        signals = (*map(self.scores, tiles), *map(self.weights, tiles))
        return (self.q, self.k, self.v, *signals, *self.queue.channels)

    def scores(self, tile: Int32 | int) -> Channel:
        both = Channel.of(self.variant.memory, "scores", readers=FRAGMENTS)
        return both.part(tile, self.variant.tiles)

    def weights(self, tile: Int32 | int) -> Channel:
        """Its release also says that the tile's output is at rest."""
        both = Channel.of(self.variant.memory, "weights", readers=1, writers=FRAGMENTS)
        return both.part(tile, self.variant.tiles)


@dataclass(frozen=True)
class Issuer:
    block: Block
    lease: Lease

    @cute.jit
    def issue(self, work: Work, turn: Int32, first: Int32) -> None:
        """A step's scores go ahead of the product with the values of the step before."""
        block, tiles = self.block, self.block.variant.tiles
        q = block.tile(block.q.wait(turn), block.variant.rows)
        # Unrolled over the tiles, it would keep all the descriptors of Q in registers, and spill.
        for number in cutlass.range((work.steps + 1) * tiles, unroll=1):
            step, tile = divide(number, tiles)
            item, is_last = first + step, tile == tiles - 1
            if step < work.steps:
                self._score(q, tile, item)
                if is_last:
                    self.lease.core.commit(block.k.empty(item))
                if is_last & (step == work.steps - 1):
                    self.lease.core.commit(block.q.empty(turn))
            if step > 0:
                self._add_values(tile, item - 1, step > 1)
                if is_last:
                    self.lease.core.commit(block.v.empty(item - 1))

    def _score(self, q: Tile, tile: Int32, item: Int32) -> None:
        block, core, variant = self.block, self.lease.core, self.block.variant
        k = block.tile(block.k.wait(item), variant.keys)
        # The buffer is free once the tile that had it last has read its scores.
        block.scores(variant.tiles - 1 - tile).acquire(item + tile)
        scores = self.lease.cells("scores")
        core.multiply(scores, q.view(row=tile * LANES), k, variant.features.head_dim)
        core.commit(block.scores(tile).full(item))

    def _add_values(self, tile: Int32, item: Int32, accumulate: Boolean) -> None:
        block, core, keys = self.block, self.lease.core, self.block.variant.keys
        values = Transposed(block.tile(block.v.wait(item), keys))
        block.weights(tile).wait(item)
        output, weights = (self.lease.cells(name, tile) for name in ("output", "weights"))
        core.multiply(output, weights, values, keys, accumulate)
        core.commit(block.weights(tile).empty(item))


@dataclass(frozen=True)
class Softmax:
    block: Block
    lease: Lease
    tile: Int32
    index: Int32  # of this warp's fragment in the tile

    @cute.jit
    def attend(self, work: Work, turn: Int32, first: Int32) -> None:
        forward, variant = self.block.forward, self.block.variant
        rows = forward.rows(work, FRAGMENTS * self.tile + self.index)
        for step in cutlass.range(work.steps, unroll=1):
            self._step(rows, work.first_key + step * variant.keys, first + step, step > 0)
        factors = forward.store_lse(work, rows)
        output = fragment.accumulator(variant.features.head_dim_v)
        self.block.weights(self.tile).acquire(first + work.steps)
        # The next tile cannot overwrite it: its first product waits for this warp's weights.
        self.lease.core.load(self._own("output", self.tile), output)
        forward.store_out(work, rows, output, factors)

    def _step(self, rows: Rows, first_key: Int32, item: Int32, has_output: Boolean) -> None:
        block, core, keys = self.block, self.lease.core, self.block.variant.keys
        scores = fragment.accumulator(keys)
        weights = registers(keys // 2, block.forward.out.element_type)

        block.scores(self.tile).wait(item)
        core.load(self._own("scores"), scores)
        block.scores(self.tile).release(item)
        rows.weigh(scores, first_key)
        fragment.narrow(scores, weights)
        block.weights(self.tile).acquire(item)
        core.store(self._own("weights", self.tile), weights)
        self._rescale(rows, has_output)
        block.weights(self.tile).publish(item)

    @cute.jit
    def _rescale(self, rows: Rows, has_output: Boolean) -> None:
        """The shift seldom moves, so the output seldom leaves tensor memory."""
        softmax, dim = rows.softmax, self.block.variant.features.head_dim_v
        if has_output & softmax.has_moved():
            for column in cutlass.range_constexpr(0, dim, _RESCALED_AT_ONCE):
                cells = self._own("output", self.tile).moved(columns=column)
                part = fragment.accumulator(_RESCALED_AT_ONCE)
                self.lease.core.load(cells, part)
                fragment.scale_rows(part, [softmax.decay[0], softmax.decay[1]])
                self.lease.core.store(cells, part)

    def _own(self, name: str, tile: Int32 | None = None) -> Cells:
        return self.lease.cells(name, tile).moved(lanes=FRAGMENT_ROWS * self.index)
