"""The backward's computing warps above head dim 128, where a warpgroup can hold only dK or dV."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from fa_sm90._toolkit.attention.backward_pass import Work
from fa_sm90._toolkit.primitives import fragment, wgmma
from fa_sm90._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm90._toolkit.primitives.tile import Tile, Transposed
from fa_sm90.backward_block import Block


@dataclass(frozen=True)
class ValueGradients:
    """S, P and dV. It passes P on to the other warpgroup."""

    block: Block
    index: Int32  # of this warp's fragment of keys

    @cute.jit
    def compute(self, work: Work, turn: Int32, first: Int32) -> None:
        block = self.block
        dv = fragment.accumulator(block.variant.features.head_dim_v, 0.0)
        k = block.key_tile(block.k.wait(turn))
        block.k.release_if(work.steps == 0, turn)
        for step in cutlass.range(work.steps, unroll=1):
            self._step(work, k, dv, turn, step, first + step)
        block.backward.store(work, work.first_key + FRAGMENT_ROWS * self.index, None, dv)

    def _step(
        self, work: Work, k: Tile, dv: cute.Tensor, turn: Int32, step: Int32, item: Int32
    ) -> None:
        block, rows = self.block, self.block.variant.rows
        scores, patch = fragment.accumulator(rows), block.patch(work, self.index, step, item)

        q = block.query_tile(block.q.wait(item))
        if block.variant.reads_ahead:
            patch = block.backward.fetch(patch, scores, "common_keys", "lse")
        wgmma.multiply(scores, k, q, block.variant.features.head_dim)
        slopes = block.slopes.acquire(item)
        wgmma.wait()
        block.k.release_if(step == work.steps - 1, turn)
        weights = block.backward.weights(scores, patch)
        fragment.spill(scores, slopes)
        block.slopes.publish(item)
        block.q.release(item)
        dout = block.query_tile(block.dout.wait(item))
        wgmma.multiply(dv, weights, Transposed(dout), rows, accumulate=True)
        wgmma.wait()
        block.dout.release(item)


@dataclass(frozen=True)
class KeyGradients:
    """dP, dS and dK."""

    block: Block
    index: Int32

    @cute.jit
    def compute(self, work: Work, turn: Int32, first: Int32) -> None:
        block = self.block
        dk = fragment.accumulator(block.variant.features.head_dim, 0.0)
        v = block.key_tile(block.v.wait(turn))
        block.v.release_if(work.steps == 0, turn)
        for step in cutlass.range(work.steps, unroll=1):
            self._step(work, v, dk, turn, step, first + step)
        block.backward.store(work, work.first_key + FRAGMENT_ROWS * self.index, dk, None)

    def _step(
        self, work: Work, v: Tile, dk: cute.Tensor, turn: Int32, step: Int32, item: Int32
    ) -> None:
        block, rows = self.block, self.block.variant.rows
        slopes, dweights = fragment.accumulator(rows), fragment.accumulator(rows)
        patch = block.patch(work, self.index, step, item)

        dout = block.query_tile(block.dout.wait(item))
        wgmma.multiply(dweights, v, dout, block.variant.features.head_dim_v)
        q = block.query_tile(block.q.wait(item))
        if block.variant.reads_ahead:
            patch = block.backward.fetch(patch, slopes, "delta")
        fragment.unspill(slopes, block.slopes.wait(item))
        block.slopes.release(item)
        wgmma.wait()
        block.dout.release(item)
        block.v.release_if(step == work.steps - 1, turn)
        dscores = block.backward.dscores(slopes, dweights, patch)
        wgmma.multiply(dk, dscores, Transposed(q), rows, accumulate=True)
        wgmma.wait()
        block.q.release(item)
