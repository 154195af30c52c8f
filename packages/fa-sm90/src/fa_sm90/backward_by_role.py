"""The backward's consumers above head dim 128, where a warpgroup can hold only dK or dV."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from fa_sm90._toolkit.attention.backward_pass import BackwardWork
from fa_sm90._toolkit.primitives import fragment, wgmma
from fa_sm90._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm90._toolkit.primitives.tile import Tile, Transposed
from fa_sm90.backward_block import Sm90BackwardBlock


@dataclass(frozen=True)
class DvConsumer:
    """S, P and dV. It passes P on to the other warpgroup."""

    block: Sm90BackwardBlock
    index: Int32  # of this warp's fragment of keys

    @cute.jit
    def compute(self, work: BackwardWork, tile_index: Int32, first: Int32) -> None:
        block = self.block
        dv = fragment.accumulator(block.variant.features.head_dim_v, 0.0)
        k = block.key_tile(block.k.wait(tile_index))
        block.k.release_if(work.steps == 0, tile_index)
        for step in cutlass.range(work.steps, unroll=1):
            self._step(work, k, dv, tile_index, step, first + step)
        block.backward.store(work, work.first_key + FRAGMENT_ROWS * self.index, None, dv)

    def _step(
        self,
        work: BackwardWork,
        k: Tile,
        dv: cute.Tensor,
        tile_index: Int32,
        step: Int32,
        item: Int32,
    ) -> None:
        block, rows = self.block, self.block.variant.rows
        scores = fragment.accumulator(rows)

        q = block.query_tile(block.q.wait(item))
        coords = block.coords(work, self.index, step, item)
        if block.variant.reads_ahead:
            coords = block.backward.fetch(coords, scores, "common_keys", "lse")
        wgmma.multiply(scores, k, q, block.variant.features.head_dim)
        scaled_probs = block.scaled_probs.acquire(item)
        wgmma.wait()
        block.k.release_if(step == work.steps - 1, tile_index)
        probs = block.backward.probs(scores, coords)
        fragment.to_shared(scores, scaled_probs)
        block.scaled_probs.publish(item)
        block.q.release(item)
        dout = block.query_tile(block.dout.wait(item))
        wgmma.multiply(dv, probs, Transposed(dout), rows, accumulate=True)
        wgmma.wait()
        block.dout.release(item)


@dataclass(frozen=True)
class DkConsumer:
    """dP, dS and dK."""

    block: Sm90BackwardBlock
    index: Int32

    @cute.jit
    def compute(self, work: BackwardWork, tile_index: Int32, first: Int32) -> None:
        block = self.block
        dk = fragment.accumulator(block.variant.features.head_dim, 0.0)
        v = block.key_tile(block.v.wait(tile_index))
        block.v.release_if(work.steps == 0, tile_index)
        for step in cutlass.range(work.steps, unroll=1):
            self._step(work, v, dk, tile_index, step, first + step)
        block.backward.store(work, work.first_key + FRAGMENT_ROWS * self.index, dk, None)

    def _step(
        self,
        work: BackwardWork,
        v: Tile,
        dk: cute.Tensor,
        tile_index: Int32,
        step: Int32,
        item: Int32,
    ) -> None:
        block, rows = self.block, self.block.variant.rows
        scaled_probs, dprobs = fragment.accumulator(rows), fragment.accumulator(rows)

        dout = block.query_tile(block.dout.wait(item))
        wgmma.multiply(dprobs, v, dout, block.variant.features.head_dim_v)
        q = block.query_tile(block.q.wait(item))
        coords = block.coords(work, self.index, step, item)
        if block.variant.reads_ahead:
            coords = block.backward.fetch(coords, scaled_probs, "delta")
        fragment.from_shared(scaled_probs, block.scaled_probs.wait(item))
        block.scaled_probs.release(item)
        wgmma.wait()
        block.dout.release(item)
        block.v.release_if(step == work.steps - 1, tile_index)
        dscores = block.backward.dscores(scaled_probs, dprobs, coords)
        wgmma.multiply(dk, dscores, Transposed(q), rows, accumulate=True)
        wgmma.wait()
        block.q.release(item)
