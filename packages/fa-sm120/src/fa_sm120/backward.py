"""The backward kernel: a block for each key tile, with V, dK and dV in registers throughout.

dS goes to shared memory, where all warps read it for their fragments of the transposed dQ.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_sm120._toolkit.attention.backward_pass import BackwardPass, FragmentCoords
from fa_sm120._toolkit.attention.inputs import AttentionInputs
from fa_sm120._toolkit.primitives import fragment, mma
from fa_sm120._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm120._toolkit.primitives.memory import load, store
from fa_sm120._toolkit.primitives.scalar import warp_index
from fa_sm120._toolkit.primitives.tile import Transposed
from fa_sm120.backward_block import BackwardTensors, Sm120BackwardBlock, buffer
from fa_sm120.variants import THREADS, WARPS, Sm120BackwardVariant


def launch(
    variant: Sm120BackwardVariant,
    inputs: AttentionInputs,
    dout: cute.Tensor,
    backward: BackwardPass,
    _: Int32,
    stream: Any,
) -> None:
    attention_backward(
        variant, BackwardTensors(inputs.q, inputs.k, inputs.v, dout), backward
    ).launch(
        grid=backward.scheduler.most(),
        block=THREADS,
        smem=variant.memory.size,
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def attention_backward(
    variant: Constexpr[Sm120BackwardVariant], sources: BackwardTensors, backward: BackwardPass
) -> None:
    number = cute.arch.block_idx()[0]
    if cutlass.const_expr(variant.deterministic):
        # Blocks may start in any order, and none may wait for one that has not started.
        if warp_index() == 0:
            store(buffer(variant, "number"), [backward.scheduler.claim(Int32(0))])
        cute.arch.sync_threads()
        (number,) = load(buffer(variant, "number"), Int32)
    if number < backward.scheduler.size():
        block = Sm120BackwardBlock(variant, sources, backward, backward.describe(number))
        block.open()
        if cutlass.const_expr(variant.splits_keys):
            KeyWarp.of(block, keeps_dk=True, keeps_dv=True).run()
        else:
            _run_by_role(block)


@cute.jit
def _run_by_role(block: Sm120BackwardBlock) -> None:
    if warp_index() < WARPS // 2:
        KeyWarp.of(block, keeps_dk=False, keeps_dv=True).run()
    else:
        KeyWarp.of(block, keeps_dk=True, keeps_dv=False).run()


@dataclass(frozen=True)
class KeyWarp:
    """One fragment of keys. `v` and `dk`, or `dv`, are None in a warp that has the other role."""

    block: Sm120BackwardBlock
    row: Int32  # in the key tile
    k: Any  # in shared memory, or in registers
    k_for_dq: list[Any]  # likewise
    v: Any
    dk: Any
    dv: Any

    @staticmethod
    def of(block: Sm120BackwardBlock, *, keeps_dk: bool, keeps_dv: bool) -> "KeyWarp":
        variant, features, span = block.variant, block.variant.features, block.work.keys
        row = (FRAGMENT_ROWS * warp_index()) & (variant.keys - 1)
        k: Any = block.keys.view(row=row)
        k_for_dq: list[Any] = [Transposed(block.keys.from_column(x)) for x in block.dq.columns]
        v = dk = None
        if keeps_dk:
            first, head = span.start + block.work.first_key + row, block.kv_head
            v = fragment.load_rows(block.sources.v, span.batch, first, head, span.end)
            dk = fragment.accumulator(features.head_dim, 0.0)
        dv = fragment.accumulator(features.head_dim_v, 0.0) if keeps_dv else None
        if variant.keeps_k and keeps_dv:
            k = mma.in_registers(k, features.head_dim)
        if variant.keeps_k and variant.splits_keys:
            k_for_dq = [mma.in_registers(x, variant.keys) for x in k_for_dq]
        return KeyWarp(block, row, k, k_for_dq, v, dk, dv)

    @cute.jit
    def run(self) -> None:
        block = self.block
        for step in cutlass.range(block.work.steps, unroll=1):
            block.begin_step(step)
            self._step(step)
            block.end_step(step, self.k_for_dq)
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
            scaled_probs = self._scores(step, first)
            self._add_to_dv(self._probs(scaled_probs, step, first), step, first)
            self._add_to_dk(scaled_probs, self._dprobs(step, first), step, first)

    def _step_for_dv(self, step: Int32) -> None:
        """Larger head dims, first four warps: S, P and dV. They pass P on to the others."""
        scaled_probs = self._scores(step, 0)
        probs = self._probs(scaled_probs, step, 0)
        fragment.to_shared(scaled_probs, buffer(self.block.variant, "scaled_probs"))
        cute.arch.barrier_arrive(barrier_id=1, number_of_threads=THREADS)
        self._add_to_dv(probs, step, 0)

    def _step_for_dk(self, step: Int32) -> None:
        """Larger head dims, last four warps: dP, dS and dK."""
        dprobs, scaled_probs = self._dprobs(step, 0), fragment.accumulator(self.block.variant.rows)
        cute.arch.barrier(barrier_id=1, number_of_threads=THREADS)
        fragment.from_shared(scaled_probs, buffer(self.block.variant, "scaled_probs"))
        self._add_to_dk(scaled_probs, dprobs, step, 0)

    def _scores(self, step: Int32, first: Int32 | int) -> cute.Tensor:
        block, scores = self.block, fragment.accumulator(self.block.variant.rows_at_once)
        q = block.rows("q", step).view(row=first)
        mma.multiply([scores], [self.k], q, block.variant.features.head_dim)
        return scores

    def _probs(self, scores: cute.Tensor, step: Int32, first: Int32 | int) -> cute.Tensor:
        return self.block.backward.probs(scores, self._coords(step, first))

    def _coords(self, step: Int32, first: Int32 | int) -> FragmentCoords:
        record = buffer(self.block.variant, "record", step)
        return FragmentCoords(self.block.work, step, record, self._first_key, first)

    def _dprobs(self, step: Int32, first: Int32 | int) -> cute.Tensor:
        block, dprobs = self.block, fragment.accumulator(self.block.variant.rows_at_once)
        dout = block.rows("dout", step).view(row=first)
        mma.multiply([dprobs], [self.v], dout, block.variant.features.head_dim_v)
        return dprobs

    def _add_to_dv(self, probs: cute.Tensor, step: Int32, first: Int32 | int) -> None:
        dout = Transposed(self.block.rows("dout", step).view(row=first))
        mma.multiply([self.dv], [probs], dout, self.block.variant.rows_at_once, accumulate=True)

    def _add_to_dk(
        self, scaled_probs: cute.Tensor, dprobs: cute.Tensor, step: Int32, first: Int32 | int
    ) -> None:
        block, variant = self.block, self.block.variant
        dscores = block.backward.dscores(scaled_probs, dprobs, self._coords(step, first))
        block.dscores(step).view(row=self.row).from_column(first).store_fragment(dscores)
        q = Transposed(block.rows("q", step).view(row=first))
        mma.multiply([self.dk], [dscores], q, variant.rows_at_once, accumulate=True)

    @property
    def _first_key(self) -> Int32:
        return self.block.work.first_key + self.row
