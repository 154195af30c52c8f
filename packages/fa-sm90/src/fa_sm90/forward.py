"""The forward kernel: persistent blocks of a scheduler, a producer and consumer warpgroups."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from fa_sm90._toolkit.attention.forward_loads import ForwardSources
from fa_sm90._toolkit.attention.forward_pass import ForwardPass, ForwardWork
from fa_sm90._toolkit.attention.inputs import AttentionInputs
from fa_sm90._toolkit.primitives import fragment, mma, wgmma
from fa_sm90._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm90._toolkit.primitives.memory import registers
from fa_sm90._toolkit.primitives.scalar import warp_index
from fa_sm90._toolkit.primitives.tile import PRODUCT_STEP, Tile, Transposed
from fa_sm90.query_block import QueryBlock, launch_blocks
from fa_sm90.speculation import MAX_PROB, MAX_RECOVERABLE, SpeculatingFragment, are_within
from fa_sm90.variants import Sm90ForwardVariant


def launch(
    variant: Sm90ForwardVariant,
    inputs: AttentionInputs,
    forward: ForwardPass,
    blocks: Int32,
    stream: Any,
) -> None:
    kernel = attention_forward(variant, ForwardSources.of(variant, inputs), forward)
    launch_blocks(kernel, variant, blocks, stream)


@cute.kernel
def attention_forward(
    variant: Constexpr[Sm90ForwardVariant], sources: ForwardSources, forward: ForwardPass
) -> None:
    Sm90ForwardBlock.of(variant, sources, forward).run()


@dataclass(frozen=True)
class Sm90ForwardBlock(QueryBlock):
    @cute.jit
    def attend(self, work: ForwardWork, tile_index: Int32, first: Int32, warp: Int32) -> None:
        """The softmax of a step runs while the step before multiplies its values."""
        features, keys = self.variant.features, self.variant.keys
        rows = self.rows(work, warp)
        scores = fragment.accumulator(keys)
        probs = registers(keys // 2, self.forward.out.element_type)
        output = fragment.accumulator(features.head_dim_v, 0.0)

        q = self.tile(self.q.wait(tile_index), self.variant.rows).view(row=(warp >> 2) * wgmma.ROWS)
        wgmma.multiply(scores, q, self.tile(self.k.wait(first), keys), features.head_dim)
        wgmma.wait()
        self.k.release(first)
        may_speculate = self.biased(rows, first).exact_step(scores, work.first_key)
        self.release_bias(first)
        rows.drop(scores, work.first_key)
        fragment.narrow(scores, probs)
        self.v.wait(first)

        first_key, last = work.first_key, first + work.steps - 1
        for item in cutlass.range(first + 1, last + 1, unroll=1):
            first_key += self.forward.key_stride
            k = self.tile(self.k.wait(item), keys)
            wgmma.multiply(scores, q, k, features.head_dim)
            wgmma.multiply(output, probs, self._values(item - 1), keys, accumulate=True)
            wgmma.wait(pending=1)
            biased = self.biased(rows, item)
            may_speculate = self._softmax_step(
                biased, may_speculate, scores, first_key, q, k, output
            )
            self.k.release(item)
            self.release_bias(item)
            rows.drop(scores, first_key)
            # This also ends a basic block, or ptxas would hoist the next wait above the softmax.
            self.v.wait(item)
            wgmma.wait()
            self.v.release(item - 1)
            fragment.narrow(scores, probs)

        self.q.release(tile_index)
        wgmma.multiply(output, probs, self._values(last), keys, accumulate=True)
        work, rows = self.recalled(work, rows, warp)
        factors = self.forward.store_lse(work, rows)
        wgmma.wait()
        self.v.release(last)
        self.forward.store_out(work, rows, output, factors)

    def rows(self, work: ForwardWork, warp: Int32) -> SpeculatingFragment:
        return SpeculatingFragment.of(super().rows(work, warp), self.forward.out.element_type)

    def biased(self, rows: SpeculatingFragment, item: Int32) -> SpeculatingFragment:
        """The fragment with its bias for a step, if the kernel stages that."""
        return rows

    def release_bias(self, item: Int32) -> None:
        pass

    @cute.jit
    def _softmax_step(
        self,
        rows: SpeculatingFragment,
        may_speculate: Boolean,
        scores: cute.Tensor,
        first_key: Int32,
        q: Tile,
        k: Tile,
        output: cute.Tensor,
    ) -> Boolean:
        """Says whether the next may speculate. The usual step passes all others in one branch."""
        softmax, sums = rows.softmax, registers(2, Float32, Float32.inf)
        speculates = may_speculate & rows.suits_speculation(first_key, self.variant.keys)
        self._speculate_if(speculates, rows, scores, first_key, sums)
        if softmax.are_minor(sums):
            softmax.add(sums)
        elif are_within(sums, MAX_PROB):
            softmax.add_dominant(sums, scores)
        else:
            if are_within(sums, MAX_RECOVERABLE):
                softmax.add(sums)
                may_speculate = rows.raise_row_max(scores, first_key)
            else:
                if speculates:
                    self._score_again(scores, q, k)
                may_speculate = rows.exact_step(scores, first_key)
            if softmax.needs_rescale():
                wgmma.wait()  # for the step before's product
                fragment.scale_rows(output, [softmax.correction[0], softmax.correction[1]])
        return may_speculate

    @cute.jit
    def _speculate_if(
        self,
        wanted: Boolean,
        rows: SpeculatingFragment,
        scores: cute.Tensor,
        first_key: Int32,
        sums: cute.Tensor,
    ) -> None:
        if wanted:
            rows.speculate(scores, first_key, sums)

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
