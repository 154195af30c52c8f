"""The backward kernel. Two warps copy, one issues the products, eight turn scores into P and dS,
and four add dQ to its sums. Every result has columns of its own, so no product waits for another.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, cute

from fa_sm100._toolkit.attention.backward_loads import BackwardLoads, Sources
from fa_sm100._toolkit.attention.backward_pass import BackwardPass, Patch, Step, Work
from fa_sm100._toolkit.attention.inputs import Inputs
from fa_sm100._toolkit.primitives import fragment, roles, tma
from fa_sm100._toolkit.primitives.channel import Channel
from fa_sm100._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm100._toolkit.primitives.roles import WorkQueue
from fa_sm100._toolkit.primitives.scalar import lane_index, warp_index
from fa_sm100._toolkit.primitives.tile import Tile, Transposed
from fa_sm100.lease import FRAGMENTS, ISSUING_WARP, Lease, own_fragment
from fa_sm100.tcgen05 import Cells, TensorCore
from fa_sm100.variants import BackwardVariant

_USERS = (
    FRAGMENTS + roles.WARPS
)  # of tensor memory: a warp for each fragment of keys, and the adders


def launch(
    core: TensorCore,
    variant: BackwardVariant,
    inputs: Inputs,
    dout: cute.Tensor,
    backward: BackwardPass,
    blocks: Int32,
    stream: Any,
) -> None:
    attention_backward(core, variant, Sources.of(variant, inputs, dout), backward).launch(
        grid=blocks,
        block=roles.THREADS + 32 * _USERS,
        smem=variant.memory.size,
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def attention_backward(
    core: TensorCore, variant: Constexpr[BackwardVariant], sources: Sources, backward: BackwardPass
) -> None:
    block = Block.of(variant, sources, backward)
    lease = Lease.take(core, variant.memory, variant.columns, _USERS, block.channels)
    warp = warp_index()
    if warp < roles.WARPS:
        if warp == roles.CLAIMING_WARP:
            block.queue.fill(backward, block.load_keys)
        if warp == roles.STREAMING_WARP:
            block.queue.drain(block.stream_queries)
        if warp == ISSUING_WARP:
            block.queue.drain(Issuer(block, lease).issue)
            lease.end()
    else:
        if warp < roles.WARPS + FRAGMENTS:
            block.queue.drain(Keys(block, lease, own_fragment((warp >> 2) - 1)).compute)
        else:
            block.queue.drain(Adder(block, lease).add_tile)
        lease.leave()


@dataclass(frozen=True)
class Block(BackwardLoads):
    variant: BackwardVariant
    scores: Channel
    dweights: Channel
    weights: Channel
    dscores: Channel  # in tensor memory for dK, and in shared memory for dQ
    dq: Channel

    @staticmethod
    def of(variant: BackwardVariant, sources: Sources, backward: BackwardPass) -> "Block":
        memory = variant.memory
        return Block(
            variant,
            sources,
            backward,
            WorkQueue.of(memory, readers=_USERS + 2, stop=Work.stop()),
            dq=Channel.of(memory, "dq", readers=roles.WARPS),
            **{name: Channel.of(memory, name, 1) for name in ("k", "v", "q", "record", "dout")},
            **{name: Channel.of(memory, name, FRAGMENTS) for name in ("scores", "dweights")},
            **{name: Channel.of(memory, name, 1, FRAGMENTS) for name in ("weights", "dscores")},
        )

    @property
    def channels(self) -> tuple[Channel, ...]:
        results = (self.scores, self.dweights, self.weights, self.dscores, self.dq)
        return (self.k, self.v, self.q, self.dout, *results, *self.queue.channels)


@dataclass(frozen=True)
class Issuer:
    block: Block
    lease: Lease

    @cute.jit
    def issue(self, work: Work, turn: Int32, first: Int32) -> None:
        """A step's S and dP go ahead of the gradients of the step before."""
        block = self.block
        k, v = block.key_tile(block.k.wait(turn)), block.key_tile(block.v.wait(turn))
        for step in cutlass.range(work.steps + 1, unroll=1):
            if step < work.steps:
                self._score(k, v, first + step)
            if step > 0:
                self._add_gradients(k, first + step - 1, step > 1)
        self.lease.core.commit(block.k.empty(turn))
        self.lease.core.commit(block.v.empty(turn))

    def _score(self, k: Tile, v: Tile, item: Int32) -> None:
        block, core, cells = self.block, self.lease.core, self.lease.cells
        features = block.variant.features

        q = block.query_tile(block.q.wait(item))
        block.scores.acquire(item)
        core.multiply(cells("scores"), k, q, features.head_dim)
        core.commit(block.scores.full(item))

        dout = block.query_tile(block.dout.wait(item))
        block.dweights.acquire(item)
        core.multiply(cells("dweights"), v, dout, features.head_dim_v)
        core.commit(block.dweights.full(item))

    def _add_gradients(self, k: Tile, item: Int32, accumulate: Boolean) -> None:
        block, core, cells = self.block, self.lease.core, self.lease.cells
        q, dout = (Transposed(block.query_tile(c.buffer(item))) for c in (block.q, block.dout))

        block.weights.wait(item)
        core.multiply(cells("dv"), cells("weights"), dout, block.variant.rows, accumulate)
        core.commit(block.weights.empty(item))
        core.commit(block.dout.empty(item))

        dscores = block.query_tile(block.dscores.wait(item))
        core.multiply(cells("dk"), cells("dscores"), q, block.variant.rows, accumulate)
        core.commit(block.q.empty(item))

        block.dq.acquire(item)
        core.multiply(cells("dq"), Transposed(k), dscores, block.variant.keys)
        core.commit(block.dq.full(item))
        core.commit(block.dscores.empty(item))


@dataclass(frozen=True)
class Keys:
    """The warp of one fragment of keys."""

    block: Block
    lease: Lease
    index: Int32

    @cute.jit
    def compute(self, work: Work, turn: Int32, first: Int32) -> None:
        backward, features = self.block.backward, self.block.variant.features
        first_key = work.first_key + FRAGMENT_ROWS * self.index
        for step in cutlass.range(work.steps, unroll=1):
            record = self.block.record.buffer(first + step)
            self._step(Patch(work, step, record, first_key), first + step)
        # This follows the tile's last product. The next tile's dK and dV wait for this warp's P.
        self.block.dscores.acquire(first + work.steps)
        backward.store(work, first_key, None, self._gradient(work, "dv", features.head_dim_v))
        backward.store(work, first_key, self._gradient(work, "dk", features.head_dim), None)

    def _step(self, patch: Patch, item: Int32) -> None:
        block, core = self.block, self.lease.core
        scores, dweights = (fragment.accumulator(block.variant.rows) for _ in range(2))

        block.q.wait(item)  # for the record, which stays until dK's product has used this dS
        block.scores.wait(item)
        core.load(self._own("scores"), scores)
        block.scores.release(item)
        weights = block.backward.weights(scores, patch)
        block.weights.acquire(item)
        core.store(self._own("weights"), weights)
        block.weights.publish(item)

        block.dweights.wait(item)
        core.load(self._own("dweights"), dweights)
        block.dweights.release(item)
        dscores = block.backward.dscores(scores, dweights, patch)
        shared = block.query_tile(block.dscores.acquire(item))
        core.store(self._own("dscores"), dscores)
        shared.from_column(FRAGMENT_ROWS * self.index).store_transposed(dscores)
        tma.make_visible_to_async_readers()
        block.dscores.publish(item)

    @cute.jit
    def _gradient(self, work: Work, name: Constexpr[str], dim: Constexpr[int]) -> cute.Tensor:
        gradient = fragment.accumulator(dim, 0.0)
        if work.steps > 0:
            self.lease.core.load(self._own(name), gradient)
        return gradient

    def _own(self, name: str) -> Cells:
        return self.lease.cells(name).moved(lanes=FRAGMENT_ROWS * self.index)


@dataclass(frozen=True)
class Adder:
    """A warp that adds 32 head dims of the transposed dQ to their sums in global memory."""

    block: Block
    lease: Lease

    @cute.jit
    def add_tile(self, work: Work, turn: Int32, first: Int32) -> None:
        for index in cutlass.range(work.steps, unroll=1):
            self._add_step(work, self.block.backward.step(work, index), first + index)

    @cute.jit
    def _add_step(self, work: Work, step: Step, item: Int32) -> None:
        backward, variant = self.block.backward, self.block.variant
        fragments = self._take(item)
        if cutlass.const_expr(variant.deterministic):
            turn = backward.turn(work, step, warp_index() & 3)
            keeps_order = turn.exists & (lane_index() == 0)
            if keeps_order:
                turn.wait()
            cute.arch.sync_warp()
        for half in cutlass.range_constexpr(2):
            column = FRAGMENT_ROWS * own_fragment(half)
            if column < variant.features.head_dim:
                backward.add_dq(work, fragments[half], step.head, step.first_row, column)
        if cutlass.const_expr(variant.deterministic):
            cute.arch.sync_warp()
            if keeps_order:
                turn.pass_on()

    def _take(self, item: Int32) -> list[cute.Tensor]:
        fragments = [fragment.accumulator(self.block.variant.rows) for _ in range(2)]
        self.block.dq.wait(item)
        for half, dq in enumerate(fragments):
            cells = self.lease.cells("dq").moved(lanes=FRAGMENT_ROWS * own_fragment(half))
            self.lease.core.load(cells, dq)
        self.block.dq.release(item)
        return fragments
