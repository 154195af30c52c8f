"""The warp that starts every product of the backward.

The PTX manual orders only products with one accumulator. So where a product overwrites the operand
of another, this warp waits for that one's commit.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, cute

from fa_sm100._toolkit.attention.backward_pass import BackwardWork
from fa_sm100._toolkit.primitives.shared_memory import PANEL_COLUMNS
from fa_sm100._toolkit.primitives.tile import Tile, Transposed
from fa_sm100.backward_block import Sm100BackwardBlock, StepItems
from fa_sm100.tmem import TmemAllocation
from fa_sm100.variants import LANES, Overlay


@dataclass(frozen=True)
class BackwardMmaWarp:
    block: Sm100BackwardBlock
    tmem: TmemAllocation

    @cute.jit
    def issue(self, work: BackwardWork, tile_index: Int32, first: Int32) -> None:
        """A step's S goes ahead of dK and dQ of the step before."""
        block = self.block
        block.k.wait(tile_index)
        block.v.wait(tile_index)
        if cutlass.const_expr(block.variant.two_passes):
            self._issue_dv_pass(work.steps, block.dv_pass(first))
        for step in cutlass.range(work.steps + 1, unroll=1):
            items = block.main_pass(work, first).plus(step)
            if step < work.steps:
                self._score(items)
            if step > 0:
                self._add_dk_and_dq(items.plus(-1), step > 1)
            if step < work.steps:
                self._use_dout(items, step > 0)
        self.tmem.core.commit(block.k.empty(tile_index))
        self.tmem.core.commit(block.v.empty(tile_index))

    @cute.jit
    def _issue_dv_pass(self, steps: Int32, first: StepItems) -> None:
        for step in cutlass.range(steps + 1, unroll=1):
            if step < steps:
                self._score(first.plus(step))
            if step > 0:
                items = first.plus(step - 1)
                dout = self.block.query_tile(self.block.dout.wait(items.loaded))
                self._add_dv(dout, items, step > 1)
                self.tmem.core.commit(self.block.dout.empty(items.loaded))
                self.tmem.core.commit(self.block.q.empty(items.loaded))

    def _score(self, items: StepItems) -> None:
        block, core = self.block, self.tmem.core
        q = block.query_tile(block.q.wait(items.loaded))
        if block.variant.overlay >= Overlay.OPERANDS:
            block.probs.acquire(items.own)
        else:
            block.scores.acquire(items.loaded)
        k = block.key_tile(_anew(block.k.buffers, items))
        core.multiply(self.tmem.region("scores"), k, q, block.variant.features.head_dim)
        core.commit(block.scores.full(items.loaded))

    def _use_dout(self, items: StepItems, accumulate: Boolean) -> None:
        block, core, variant = self.block, self.tmem.core, self.block.variant
        v = block.key_tile(_anew(block.v.buffers, items))
        dout = block.query_tile(_anew(block.dout.wait(items.loaded), items))
        # The step before has published its dS, and so has read its dP.
        if variant.overlay == Overlay.DQ:
            block.dq.acquire(items.own)
        core.multiply(self.tmem.region("dprobs"), v, dout, variant.features.head_dim_v)
        core.commit(block.dprobs.full(items.own))
        if not variant.two_passes:
            self._add_dv(dout, items, accumulate)
        core.commit(block.dout.empty(items.loaded))

    def _add_dv(self, dout: Tile, items: StepItems, accumulate: Boolean) -> None:
        block, core, region = self.block, self.tmem.core, self.tmem.region
        block.probs.wait(items.own)
        core.multiply(region("dv"), region("probs"), Transposed(dout), dout.rows, accumulate)
        core.commit(block.probs.empty(items.own))

    def _add_dk_and_dq(self, items: StepItems, accumulate: Boolean) -> None:
        block, core, region = self.block, self.tmem.core, self.tmem.region
        variant, q = block.variant, block.query_tile(block.q.buffer(items.loaded))
        k = block.key_tile(_anew(block.k.buffers, items))
        dscores = block.query_tile(_anew(block.dscores.wait(items.own), items))
        core.multiply(region("dk"), region("dscores"), Transposed(q), variant.rows, accumulate)
        core.commit(block.q.empty(items.loaded))

        if variant.overlay == Overlay.DQ:
            self._await_dk(items)
        else:
            block.dq.acquire(items.own)
        for i in range(variant.dq_products):
            dq = region("dq").part(i * variant.rows, variant.rows)
            dims = Transposed(k.view(panel=i * LANES // PANEL_COLUMNS))
            core.multiply(dq, dims, dscores, variant.keys)
        core.commit(block.dq.full(items.own))
        core.commit(block.dscores.empty(items.own))
        if variant.overlay == Overlay.OPERANDS:
            self._await_dk(items)  # for the next dP

    def _await_dk(self, items: StepItems) -> None:
        """Its commit is the one that frees q."""
        self.block.q.acquire(items.loaded + self.block.q.stages)


def _anew(address: Int32, items: StepItems) -> Int32:
    """Adds a 0 that ptxas cannot see, or it would keep every descriptor from step to step."""
    return address + (items.own >> 31)
