"""The forward kernel: persistent blocks in which two warps copy and warpgroups compute."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, cute

from fa_sm90._toolkit.attention.forward_loads import Sources
from fa_sm90._toolkit.attention.forward_pass import ForwardPass, Rows, Work
from fa_sm90._toolkit.attention.inputs import Inputs
from fa_sm90._toolkit.attention.softmax import KEPT, LOST, OUTGROWN
from fa_sm90._toolkit.primitives import fragment, mma, wgmma
from fa_sm90._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm90._toolkit.primitives.memory import registers
from fa_sm90._toolkit.primitives.scalar import warp_index
from fa_sm90._toolkit.primitives.tile import PRODUCT_STEP, Tile, Transposed
from fa_sm90.query_block import QueryBlock, launch_blocks
from fa_sm90.variants import ForwardVariant


def launch(
    variant: ForwardVariant, inputs: Inputs, forward: ForwardPass, blocks: Int32, stream: Any
) -> None:
    kernel = attention_forward(variant, Sources.of(variant, inputs), forward)
    launch_blocks(kernel, variant, blocks, stream)


@cute.kernel
def attention_forward(
    variant: Constexpr[ForwardVariant], sources: Sources, forward: ForwardPass
) -> None:
    Block.of(variant, sources, forward).run()


@dataclass(frozen=True)
class Block(QueryBlock):
    @cute.jit
    def attend(self, work: Work, turn: Int32, first: Int32, warp: Int32) -> None:
        """The softmax of a step runs while the step before multiplies its values."""
        features, keys = self.variant.features, self.variant.keys
        rows = self.rows(work, warp)
        scores = fragment.accumulator(keys)
        weights = registers(keys // 2, self.forward.out.element_type)
        output = fragment.accumulator(features.head_dim_v, 0.0)

        q = self.tile(self.q.wait(turn), self.variant.rows).view(row=(warp >> 2) * wgmma.ROWS)
        wgmma.multiply(scores, q, self.tile(self.k.wait(first), keys), features.head_dim)
        wgmma.wait()
        self.k.release(first)
        may_guess = self._weigh(rows, scores, work.first_key)
        fragment.narrow(scores, weights)
        self.v.wait(first)

        first_key, last = work.first_key, first + work.steps - 1
        for item in cutlass.range(first + 1, last + 1, unroll=1):
            first_key += keys
            k = self.tile(self.k.wait(item), keys)
            wgmma.multiply(scores, q, k, features.head_dim)
            wgmma.multiply(output, weights, self._values(item - 1), keys, accumulate=True)
            wgmma.wait(pending=1)
            outcome = self._guess(rows, may_guess, scores, first_key, q, k)
            self.k.release(item)
            if outcome == LOST:
                may_guess = self._weigh(rows, scores, first_key)
            elif outcome == OUTGROWN:
                rows.softmax.follow_largest(scores)
            # This also ends a basic block, or ptxas would hoist the next wait above the softmax.
            self.v.wait(item)
            wgmma.wait()
            self.v.release(item - 1)
            if outcome != KEPT:
                rows.softmax.rescale(output)
            fragment.narrow(scores, weights)

        self.q.release(turn)
        wgmma.multiply(output, weights, self._values(last), keys, accumulate=True)
        factors = self.forward.store_lse(work, rows)
        wgmma.wait()
        self.v.release(last)
        self.forward.store_out(work, rows, output, factors)

    @staticmethod
    def _weigh(rows: Rows, scores: cute.Tensor, first_key: Int32) -> Boolean:
        """Says whether the next step may guess."""
        rows.weigh(scores, first_key)
        return rows.softmax.prepare_to_guess() if rows.modifiers is None else Boolean(False)

    @cute.jit
    def _guess(
        self,
        rows: Rows,
        may_guess: Boolean,
        scores: cute.Tensor,
        first_key: Int32,
        q: Tile,
        k: Tile,
    ) -> Int32:
        """Unmasked scores nearly always suit the shift, and then need no maximum."""
        outcome = Int32(LOST)
        rows.softmax.decay.fill(1.0)  # or the last step's would stay in registers
        if cutlass.const_expr(rows.modifiers is None):
            if may_guess & rows.common.covers(first_key, self.variant.keys):
                rows.softmax.score.cap(scores)
                outcome = rows.softmax.guess(scores)
                if outcome == LOST:
                    self._score_again(scores, q, k)
        return outcome

    @cute.jit
    def _score_again(self, scores: cute.Tensor, q: Tile, k: Tile) -> None:
        """By this warp alone: the others of its warpgroup have moved on."""
        own = q.view(row=FRAGMENT_ROWS * (warp_index() & 3))
        scores.fill(0.0)
        for term in cutlass.range(0, self.variant.features.head_dim, PRODUCT_STEP, unroll=1):
            left, right = own.from_column(term), k.from_column(term)
            mma.multiply([scores], [left], right, PRODUCT_STEP, accumulate=True)

    def _values(self, item: Int32) -> Transposed:
        return Transposed(self.tile(self.v.buffer(item), self.variant.keys))
