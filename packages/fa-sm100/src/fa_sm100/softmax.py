"""A step of the shared online softmax, in fewer instructions and with fewer exponentials."""

import functools
import operator
from dataclasses import dataclass

from cutlass import Boolean, Constexpr, Float32, cute

from fa_sm100._toolkit.attention.features import Features
from fa_sm100._toolkit.attention.softmax import OnlineSoftmax, largest_score
from fa_sm100._toolkit.primitives.branches import keep_branch, target_capability
from fa_sm100._toolkit.primitives.memory import registers
from fa_sm100._toolkit.primitives.scalar import select
from fa_sm100.pairs import Pair, assign, pairs_of
from fa_sm100.polynomial import polynomial_exp2
from fa_sm100.tcgen05 import TensorCore

# Of every 16 pairs of scores, those that take the polynomial. They are spread out, so that the
# unit for exponentials always has work.
_BY_POLYNOMIAL = (2, 7, 12)
# More than an approximate division can add to a ceiling, unless `row_max` is large.
_CEILING_MARGIN = 2.0**-8


def uses_polynomial(features: Features) -> bool:
    """Only where exponentials take as long as the products, and issue slots are to spare."""
    has_fast_exponentials = target_capability() == (10, 3)
    is_narrow = features.head_dim + features.head_dim_v <= 256
    return is_narrow and not features.modified and not has_fast_exponentials


@dataclass(frozen=True)
class PairedSoftmax:
    core: TensorCore
    state: OnlineSoftmax
    # `state.ceiling` at the last update of `row_max`, in the units of scores. Row sums only grow
    # between updates, so the true ceiling is no lower, and a step under these would move nothing.
    ceilings: cute.Tensor
    uses_polynomial: Constexpr[bool]

    @staticmethod
    def start(core: TensorCore, state: OnlineSoftmax, features: Features) -> "PairedSoftmax":
        ceilings = registers(2, Float32, -Float32.inf)
        return PairedSoftmax(core, state, ceilings, uses_polynomial(features))

    @cute.jit
    def step(self, scores: cute.Tensor) -> Boolean:
        """Turn masked scores into probabilities. Says whether `state.correction` is this step's."""
        factor = self.state.score.to_exponent
        may_move = self._exceeds_ceilings(scores)
        if may_move:
            keep_branch()
            factor = self._update_row_max(scores)
        self._exponentiate(scores, factor)
        return may_move

    def _exceeds_ceilings(self, scores: cute.Tensor) -> Boolean:
        above = [largest_score(scores, half) > self.ceilings[half] for half in range(2)]
        return Boolean(cute.arch.vote_any_sync(above[0] | above[1]))

    def _update_row_max(self, scores: cute.Tensor) -> Float32:
        state = self.state
        factor = state.update_row_max(scores)
        is_large = state.is_large()  # then every step needs the update's rounded products
        to_score = cute.arch.rcp_approx(state.score.to_exponent)
        for half in range(2):
            state.row_sum[half] *= state.correction[half]
            ceiling = (state.ceiling(half) - _CEILING_MARGIN) * to_score
            self.ceilings[half] = select(is_large, Float32(-Float32.inf), ceiling)
        return factor

    def _exponentiate(self, scores: cute.Tensor, factor: Float32) -> None:
        probs = []
        for i, pair in enumerate(pairs_of(self.core, scores)):
            exponents = pair.fma(factor, -self.state.row_max[i % 2])
            by_polynomial = self.uses_polynomial and i % 16 in _BY_POLYNOMIAL
            probs.append(polynomial_exp2(exponents) if by_polynomial else exponents.exp2())
        assign(scores, probs)
        upper, lower = (functools.reduce(operator.add, probs[half::2]).values for half in range(2))
        (row_sums,) = pairs_of(self.core, self.state.row_sum)
        added = Pair(self.core, (upper[0] + upper[1], lower[0] + lower[1]))
        assign(self.state.row_sum, [row_sums + added])
