"""The warps that turn S and dP into P and dS, and store dK and dV."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_sm100._toolkit.attention.backward_pass import BackwardWork, FragmentCoords
from fa_sm100._toolkit.attention.score_gradients import ScoreGradients
from fa_sm100._toolkit.primitives import fragment, tma
from fa_sm100._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm100.backward_block import Sm100BackwardBlock, StepItems
from fa_sm100.score_gradients import paired_dscores, paired_probs
from fa_sm100.tcgen05 import TmemRegion
from fa_sm100.tmem import TmemAllocation
from fa_sm100.variants import Overlay

_ROWS_AT_ONCE = 64  # for which there are registers beside a whole step's scores
_STORED_AT_ONCE = 128  # columns of dK or dV


class Run(NamedTuple):
    """Some of a step's queries."""

    first: int
    rows: int
    scores: cute.Tensor
    gradients: ScoreGradients


@dataclass(frozen=True)
class ScoreGradientWarp:
    """The warp of one fragment of keys."""

    block: Sm100BackwardBlock
    tmem: TmemAllocation
    index: Int32

    @cute.jit
    def compute(self, work: BackwardWork, tile_index: Int32, first: Int32) -> None:
        block, two_passes = self.block, self.block.variant.two_passes
        if cutlass.const_expr(two_passes):
            for step in cutlass.range(work.steps, unroll=1):
                self._probs(work, step, block.dv_pass(first).plus(step), stores=True)
            block.probs.acquire(first + work.steps)
            self._store(work, "dv")
        for step in cutlass.range(work.steps, unroll=1):
            items = block.main_pass(work, first).plus(step)
            self._dscores(self._probs(work, step, items, stores=not two_passes), items.own)
        # This follows the tile's last product. The next dK and dV wait for this warp's dS and P.
        block.dscores.acquire(first + work.steps)
        if cutlass.const_expr(not two_passes):
            self._store(work, "dv")
        self._store(work, "dk")

    def _probs(self, work: BackwardWork, step: Int32, items: StepItems, stores: bool) -> list[Run]:
        block, core, rows = self.block, self.tmem.core, self.block.variant.rows
        coords = FragmentCoords(
            work, step, block.record.buffer(items.loaded), self._first_key(work)
        )
        runs, count = [], min(rows, _ROWS_AT_ONCE)
        block.q.wait(items.loaded)  # for the record, which stays until this step's last product
        block.scores.wait(items.loaded)
        for first in range(0, rows, count):
            scores = fragment.accumulator(count)
            core.load(self._own("scores").part(first, count), scores)
            gradients = block.backward.gradients(scores, coords._replace(first_row=first))
            runs.append(Run(first, count, scores, gradients))
        is_apart = block.variant.overlay == Overlay.NONE
        if is_apart:
            block.scores.release(items.loaded)
        for run in runs:
            probs = paired_probs(core, run.gradients, run.scores)
            if stores and is_apart and run.first == 0:
                block.probs.acquire(items.own)
            if stores:
                core.store(self._own("probs").part(run.first // 2, count // 2), probs)
        if stores:
            block.probs.publish(items.own)
        return runs

    def _dscores(self, runs: list[Run], item: Int32) -> None:
        """A run's dS covers only columns of dP that have been read."""
        block, core = self.block, self.tmem.core
        block.dprobs.wait(item)
        for run in runs:
            dprobs = fragment.accumulator(run.rows)
            core.load(self._own("dprobs").part(run.first, run.rows), dprobs)
            dscores = paired_dscores(core, run.gradients, run.scores, dprobs)
            if run.first == 0:
                block.dscores.acquire(item)
            core.store(self._own("dscores").part(run.first // 2, run.rows // 2), dscores)
            shared = block.query_tile(block.dscores.buffer(item)).view(row=run.first)
            shared.from_column(FRAGMENT_ROWS * self.index).store_transposed(dscores)
        tma.make_visible_to_async_readers()
        block.dscores.publish(item)

    def _store(self, work: BackwardWork, name: str) -> None:
        features = self.block.variant.features
        dim = features.head_dim if name == "dk" else features.head_dim_v
        for column in range(0, dim, _STORED_AT_ONCE):
            count = min(dim - column, _STORED_AT_ONCE)
            gradient = self._gradient(work, self._own(name).address + column, count)
            dk, dv = (gradient, None) if name == "dk" else (None, gradient)
            self.block.backward.store(work, self._first_key(work), dk, dv, column)

    @cute.jit
    def _gradient(self, work: BackwardWork, address: Int32, count: Constexpr[int]) -> cute.Tensor:
        gradient = fragment.accumulator(count, 0.0)
        if work.steps > 0:
            self.tmem.core.load(TmemRegion(address, count), gradient)
        return gradient

    def _first_key(self, work: BackwardWork) -> Int32:
        return work.first_key + FRAGMENT_ROWS * self.index

    def _own(self, name: str) -> TmemRegion:
        return self.tmem.region(name).moved(lanes=FRAGMENT_ROWS * self.index)
