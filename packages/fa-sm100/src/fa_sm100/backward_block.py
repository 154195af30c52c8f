"""What the warps of a backward block share."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from fa_sm100._toolkit.attention.backward_loads import BackwardLoads, BackwardSources
from fa_sm100._toolkit.attention.backward_pass import BackwardPass, BackwardWork
from fa_sm100._toolkit.primitives.channel import Channel
from fa_sm100._toolkit.primitives.warp_roles import WorkQueue
from fa_sm100.tmem import FRAGMENTS
from fa_sm100.variants import DQ_WARPS, Sm100BackwardVariant

TMEM_USERS = FRAGMENTS + DQ_WARPS


class StepItems(NamedTuple):
    """A step's numbers in the rings. With two passes, those that both use run twice as fast."""

    loaded: Int32  # in q, record, dout and scores
    own: Int32  # in the others

    def plus(self, steps: Int32 | int) -> "StepItems":
        return StepItems(self.loaded + steps, self.own + steps)


@dataclass(frozen=True)
class Sm100BackwardBlock(BackwardLoads):
    variant: Sm100BackwardVariant
    scores: Channel
    dprobs: Channel
    probs: Channel
    dscores: Channel  # in tensor memory for dK, and in shared memory for dQ
    dq: Channel

    @staticmethod
    def of(
        variant: Sm100BackwardVariant, sources: BackwardSources, backward: BackwardPass
    ) -> "Sm100BackwardBlock":
        memory = variant.memory
        return Sm100BackwardBlock(
            variant,
            sources,
            backward,
            WorkQueue.of(memory, readers=TMEM_USERS + 2, stop=BackwardWork.stop()),
            dq=Channel.of(memory, "dq", readers=DQ_WARPS),
            **{name: Channel.of(memory, name, 1) for name in ("k", "v", "q", "record", "dout")},
            **{name: Channel.of(memory, name, FRAGMENTS) for name in ("scores", "dprobs")},
            **{name: Channel.of(memory, name, 1, FRAGMENTS) for name in ("probs", "dscores")},
        )

    @property
    def channels(self) -> tuple[Channel, ...]:
        results = (self.scores, self.dprobs, self.probs, self.dscores, self.dq)
        return (self.k, self.v, self.q, self.dout, *results, *self.queue.channels)

    def dv_pass(self, first: Int32) -> StepItems:
        """Of the first step of the pass for dV alone."""
        return StepItems(2 * first, first)

    def main_pass(self, work: BackwardWork, first: Int32) -> StepItems:
        return StepItems(2 * first + work.steps if self.variant.two_passes else first, first)

    @cute.jit
    def produce_passes(self, work: BackwardWork, tile_index: Int32, first: Int32) -> None:
        if cutlass.const_expr(self.variant.two_passes):
            for index in cutlass.range(work.steps, unroll=1):
                self.load_queries(work, index, self.dv_pass(first).loaded + index)
        self.produce_queries(work, tile_index, self.main_pass(work, first).loaded)
