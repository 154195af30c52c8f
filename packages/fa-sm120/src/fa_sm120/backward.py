"""The backward kernel: a block for each key tile, with V, dK and dV in registers throughout.

dS goes to shared memory, where all warps read it for their fragments of the transposed dQ.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_sm120._toolkit.attention.backward_pass import BackwardPass, Patch
from fa_sm120._toolkit.attention.inputs import Inputs
from fa_sm120._toolkit.primitives import fragment, mma
from fa_sm120._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm120._toolkit.primitives.memory import load, store
from fa_sm120._toolkit.primitives.scalar import warp_index
from fa_sm120._toolkit.primitives.tile import Transposed
from fa_sm120.backward_block import Block, Sources, buffer
from fa_sm120.variants import THREADS, WARPS, BackwardVariant


def launch(
    variant: BackwardVariant,
    inputs: Inputs,
    dout: cute.Tensor,
    backward: BackwardPass,
    _: Int32,
    stream: Any,
) -> None:
    attention_backward(variant, Sources(inputs.q, inputs.k, inputs.v, dout), backward).launch(
        grid=backward.schedule.most(),
        block=THREADS,
        smem=variant.memory.size,
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def attention_backward(
    variant: Constexpr[BackwardVariant], sources: Sources, backward: BackwardPass
) -> None:
    number = cute.arch.block_idx()[0]
    if cutlass.const_expr(variant.deterministic):
        # Blocks need not start in the order of their indices, but turns must follow the starts.
        if warp_index() == 0:
            store(buffer(variant, "number"), [backward.schedule.claim()])
        cute.arch.sync_threads()
        (number,) = load(buffer(variant, "number"), Int32)
    if number < backward.schedule.size():
        block = Block(variant, sources, backward, backward.describe(number))
        block.open()
        if cutlass.const_expr(variant.splits_keys):
            Warp.of(block, keeps_dk=True, keeps_dv=True).run()
        else:
            _run_by_role(block)


@cute.jit
def _run_by_role(block: Block) -> None:
    if warp_index() < WARPS // 2:
        Warp.of(block, keeps_dk=False, keeps_dv=True).run()
    else:
        Warp.of(block, keeps_dk=True, keeps_dv=False).run()


@dataclass(frozen=True)
class Warp:
    """One fragment of keys. `v` and `dk`, or `dv`, are None in a warp that has the other role."""

    block: Block
    row: Int32  # in the key tile
    v: Any
    dk: Any
    dv: Any

    @staticmethod
    def of(block: Block, *, keeps_dk: bool, keeps_dv: bool) -> "Warp":
        features, span = block.variant.features, block.work.keys
        row = (FRAGMENT_ROWS * warp_index()) & (block.variant.keys - 1)
        v = dk = None
        if keeps_dk:
            first, head = span.start + block.work.first_key + row, block.kv_head
            v = fragment.load_rows(block.sources.v, span.batch, first, head, span.end)
            dk = fragment.accumulator(features.head_dim, 0.0)
        dv = fragment.accumulator(features.head_dim_v, 0.0) if keeps_dv else None
        return Warp(block, row, v, dk, dv)

    @cute.jit
    def run(self) -> None:
        block = self.block
        for step in cutlass.range(block.work.steps, unroll=1):
            block.begin_step(step)
            self._step(step)
            block.end_step(step)
        block.backward.store(block.work, self._first_key, self.dk, self.dv)

    def _step(self, step: Int32) -> None:
        if self.dk is None:
            self._step_for_dv(step)
        elif self.dv is None:
            self._step_for_dk(step)
        else:
            self._step_for_both(step)

    @cute.jit
    def _step_for_both(self, step: Int32) -> None:
        """Head dims to 128: each warp does all the work for its keys."""
        variant = self.block.variant
        for first in cutlass.range(0, variant.rows, variant.rows_at_once, unroll=1):
            slopes = self._scores(step, first)
            dweights = self._dweights(step, first)
            self._add_to_dv(self._weights(slopes, step, first), step, first)
            self._add_to_dk(slopes, dweights, step, first)

    def _step_for_dv(self, step: Int32) -> None:
        """Larger head dims, first four warps: S, P and dV. They pass P on to the others."""
        slopes = self._scores(step, 0)
        weights = self._weights(slopes, step, 0)
        fragment.spill(slopes, buffer(self.block.variant, "slopes"))
        cute.arch.barrier_arrive(barrier_id=1, number_of_threads=THREADS)
        self._add_to_dv(weights, step, 0)

    def _step_for_dk(self, step: Int32) -> None:
        """Larger head dims, last four warps: dP, dS and dK."""
        dweights, slopes = self._dweights(step, 0), fragment.accumulator(self.block.variant.rows)
        cute.arch.barrier(barrier_id=1, number_of_threads=THREADS)
        fragment.unspill(slopes, buffer(self.block.variant, "slopes"))
        self._add_to_dk(slopes, dweights, step, 0)

    def _scores(self, step: Int32, first: Int32 | int) -> cute.Tensor:
        block, scores = self.block, fragment.accumulator(self.block.variant.rows_at_once)
        k, q = block.keys.view(row=self.row), block.rows("q", step).view(row=first)
        mma.multiply([scores], [k], q, block.variant.features.head_dim)
        return scores

    def _weights(self, scores: cute.Tensor, step: Int32, first: Int32 | int) -> cute.Tensor:
        return self.block.backward.weights(scores, self._patch(step, first))

    def _patch(self, step: Int32, first: Int32 | int) -> Patch:
        record = buffer(self.block.variant, "record", step)
        return Patch(self.block.work, step, record, self._first_key, first)

    def _dweights(self, step: Int32, first: Int32 | int) -> cute.Tensor:
        block, dweights = self.block, fragment.accumulator(self.block.variant.rows_at_once)
        dout = block.rows("dout", step).view(row=first)
        mma.multiply([dweights], [self.v], dout, block.variant.features.head_dim_v)
        return dweights

    def _add_to_dv(self, weights: cute.Tensor, step: Int32, first: Int32 | int) -> None:
        dout = Transposed(self.block.rows("dout", step).view(row=first))
        mma.multiply([self.dv], [weights], dout, self.block.variant.rows_at_once, accumulate=True)

    def _add_to_dk(
        self, slopes: cute.Tensor, dweights: cute.Tensor, step: Int32, first: Int32 | int
    ) -> None:
        block, variant = self.block, self.block.variant
        dscores = block.backward.dscores(slopes, dweights, self._patch(step, first))
        block.dscores.view(row=self.row).from_column(first).store_fragment(dscores)
        q = Transposed(block.rows("q", step).view(row=first))
        mma.multiply([self.dk], [dscores], q, variant.rows_at_once, accumulate=True)

    @property
    def _first_key(self) -> Int32:
        return self.block.work.first_key + self.row
