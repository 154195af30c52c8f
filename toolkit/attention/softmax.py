"""Scores, the online softmax, and its gradient. Exponents are in base 2 throughout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Float32, Int32, cute

from ..primitives import fragment
from ..primitives.memory import registers
from ..primitives.scalar import LOG2_E, exp2, lane_index, log2, pinned, rounded_product, select
from .inputs import Inputs

# A masked score is -inf, and must stay so when it is scaled, even by a scale of 0.
_SMALLEST_SCALE = 1e-30
# Finite, so that a row that has seen no key yet never computes inf - inf.
LOWEST_SHIFT = -3e38
# Weights may grow to 2 ** 8, well within fp16, before the accumulator is rescaled.
_SHIFT_SLACK = 8.0
# Without a look at the maximum they may grow to this, the last power of 2 in fp16.
_MOST_WEIGHT = 2.0**15
# Up to this they can be scaled back: its reciprocal is a normal fp32.
_MOST_RECOVERABLE = 2.0**120
# The shift is a rounded product. Beyond this, a fused multiply-add would expose that rounding.
_LARGE_SHIFT = 2.0**11

# How a guess ends: with weights that suit the shift, with weights that need `follow_largest`, or
# with the scores destroyed and the state as it was.
KEPT, OUTGROWN, LOST = range(3)


@dataclass(frozen=True)
class Score:
    """From q.k to an exponent: `cap`, then the mask, then times `to_exponent`."""

    to_exponent: Any  # None if modifiers have made exponents of the scores
    to_tanh: Any

    @staticmethod
    def of(inputs: Inputs, softcap: bool) -> "Score":
        """`inputs.scale` is not negative: the launcher moves its sign into q."""
        if softcap:
            return Score(inputs.softcap * LOG2_E, inputs.scale / inputs.softcap)
        scale = inputs.scale * LOG2_E
        return Score(select(scale < _SMALLEST_SCALE, Float32(_SMALLEST_SCALE), scale), None)

    def cap(self, scores: cute.Tensor) -> None:
        if self.to_tanh is not None:
            for i in range(cute.size(scores)):
                scores[i] = cute.math.tanh(scores[i] * self.to_tanh, approx=True)

    def exponent(self, score: Float32, shift: Float32) -> Float32:
        return Float32(cute.math.fma(score, self.to_exponent, -shift))

    def weights_and_slopes(
        self, scores: cute.Tensor, lse: list[Float32], weights: cute.Tensor
    ) -> None:
        """Recompute the weights of scores, given the lse of each.

        `scores` is left holding each weight times the derivative of the cap.
        """
        exact = registers(cute.size(scores), Float32)
        for i, shift in enumerate(lse):
            score = scores[i]
            exact[i] = scores[i] = exp2(self.exponent(score, shift))
            if self.to_tanh is not None:
                scores[i] = exact[i] * cap_derivative(score)
        fragment.narrow(exact, weights)


def cap_derivative(capped: Float32) -> Float32:
    return cute.arch.fmax(1.0 - capped * capped, 0.0)


def score_gradients(slopes: cute.Tensor, dweights: cute.Tensor, delta: list[Float32]) -> None:
    """Turn dP into dS in place, given the delta of each."""
    for i, mean in enumerate(delta):
        dweights[i] = slopes[i] * (dweights[i] - mean)


@dataclass(frozen=True)
class OnlineSoftmax:
    """The state of a thread's two rows. A weight is `2 ** (exponent - shift)`.

    The shift follows a key that outweighs all before it. That key's weight is then 1, which
    survives rounding to 16 bits, so a row that one key dominates returns that key's value.
    """

    score: Score
    shift: cute.Tensor
    total: cute.Tensor  # this thread's part: the row's is the sum over its quad
    decay: cute.Tensor  # what the last move of the shift did to the earlier weights

    @staticmethod
    def start(score: Score, sink: Any = None) -> "OnlineSoftmax":
        """A sink is a key that came first and has no value."""
        shift, total = Float32(LOWEST_SHIFT), Float32(0)
        if sink is not None:
            exponent = sink * LOG2_E
            shift = cute.arch.fmax(exponent, shift)
            total = select((lane_index() & 3) == 0, exp2(exponent - shift), 0.0)
        state = (registers(2, Float32, value) for value in (shift, total, Float32(1)))
        return OnlineSoftmax(score, *state)

    def advance(self, scores: cute.Tensor) -> Any:
        """Move the shift to suit these masked scores. Returns the factor for `exponentiate`."""
        fmax, to_exponent = cute.arch.fmax, self.score.to_exponent
        for half in range(2):
            top, old = _row_fold(scores, half, fmax), self.shift[half]
            top = top if to_exponent is None else top * to_exponent
            slack = cute.arch.fmin(fmax(log2(self.total[half]), 0.0), _SHIFT_SLACK)
            self.shift[half] = _across_quad(select(top > old + slack, top, old), fmax)
            self.decay[half] = exp2(old - self.shift[half])
        return Float32(1) if to_exponent is None else self._scale_if_large(scores)

    def exponentiate(self, scores: cute.Tensor, factor: Float32) -> None:
        """After `advance`, turn the scores into weights in place."""
        for half, added in enumerate(self._to_weights(scores, factor)):
            self.total[half] = pinned(self.total[half] * self.decay[half] + added)

    def prepare_to_guess(self) -> Boolean:
        """After `exponentiate`. Says whether `guess` may take the next scores."""
        self._spread_totals()
        return self._is_large() == 0

    @cute.jit
    def guess(self, scores: cute.Tensor) -> Int32:
        """`exponentiate` without `advance`, in the hope that the shift still suits the whole warp.

        Returns `KEPT`, `OUTGROWN` or `LOST`.
        """
        # Pinned, or LLVM would add them up again in each branch.
        sums = [pinned(added) for added in self._to_weights(scores, self.score.to_exponent)]
        both = sums[0] + sums[1]
        is_minor = (sums[0] <= 4.0 * self.total[0]) & (sums[1] <= 4.0 * self.total[1])
        outcome = Int32(LOST)
        if cute.arch.vote_all_sync(is_minor & (both <= _MOST_WEIGHT)):
            self._add_to_totals(sums)
            outcome = Int32(KEPT)
        elif cute.arch.vote_all_sync(both <= _MOST_RECOVERABLE):
            self._add_to_totals(sums)
            outcome = Int32(OUTGROWN)
        return outcome

    def follow_largest(self, weights: cute.Tensor) -> None:
        """Move the shift to each row's largest weight, if that is above 1."""
        for half in range(2):
            top = _across_quad(_row_fold(weights, half, cute.arch.fmax), cute.arch.fmax)
            top = cute.arch.fmax(top, 1.0)
            self.decay[half] = cute.arch.rcp_approx(top)
            self.shift[half] += log2(top)
            self.total[half] *= self.decay[half]
        fragment.scale_rows(weights, [self.decay[0], self.decay[1]])
        self._spread_totals()

    def has_moved(self) -> Boolean:
        """Whether the last step moved the shift of any row of this warp."""
        return Boolean(cute.arch.vote_any_sync((self.decay[0] < 1.0) | (self.decay[1] < 1.0)))

    @cute.jit
    def rescale(self, output: cute.Tensor) -> None:
        """Bring the accumulator to the last step's shift, which seldom moves."""
        if self.has_moved():
            fragment.scale_rows(output, [self.decay[0], self.decay[1]])

    def finish(self) -> tuple[list[Float32], list[Float32]]:
        """Each row's normalising factor and its lse."""
        factors, lses = [], []
        for half in range(2):
            total = sum_across_quad(self.total[half])
            factors.append(select(total == 0.0, Float32(0), cute.arch.rcp_approx(total)))
            lses.append((self.shift[half] + log2(total)) * (1 / LOG2_E))
        return factors, lses

    def statistics(self, half: int) -> list[Float32]:
        """A row's shift and the logarithm of its total, which a large lse cannot both hold."""
        total = sum_across_quad(self.total[half])
        return [self.shift[half], select(total == 0.0, Float32(0), log2(total))]

    def _to_weights(self, scores: cute.Tensor, factor: Float32) -> list[Float32]:
        """In place. Returns this thread's sum for each of its rows."""
        for i in range(cute.size(scores)):
            scores[i] = exp2(cute.math.fma(scores[i], factor, -self.shift[fragment.half(i)]))
        return [_row_fold(scores, half, _add) for half in range(2)]

    def _add_to_totals(self, sums: list[Float32]) -> None:
        for half, added in enumerate(sums):
            self.total[half] = pinned(self.total[half] + added)

    def _is_large(self) -> Boolean:
        sizes = [cute.math.absf(self.shift[half]) for half in range(2)]
        return Boolean(cute.arch.vote_any_sync(cute.arch.fmax(*sizes) > _LARGE_SHIFT))

    @cute.jit
    def _scale_if_large(self, scores: cute.Tensor) -> Float32:
        """Round each product as the shift was rounded. Returns the factor that is left."""
        factor = self.score.to_exponent
        if self._is_large():
            _scale_rounding(scores, factor)
            factor = Float32(1)
        return factor

    def _spread_totals(self) -> None:
        """So that a thread can tell the row's total from its own part."""
        for half in range(2):
            self.total[half] = 0.25 * sum_across_quad(self.total[half])


def _scale_rounding(scores: cute.Tensor, factor: Float32) -> None:
    for i in range(cute.size(scores)):
        scores[i] = rounded_product(scores[i], factor)


def sum_across_quad(value: Float32) -> Float32:
    return _across_quad(value, _add)


Combine = Callable[[Float32, Float32], Float32]


def _add(a: Float32, b: Float32) -> Float32:
    return a + b


def _row_fold(scores: cute.Tensor, half: int, combine: Combine) -> Float32:
    """Reduce this thread's part of a row in two chains, to hide the latency of each step."""
    values = [scores[i] for i in fragment.row_elements(scores, half)]
    chains = values[:2]
    for i, value in enumerate(values[2:]):
        chains[i & 1] = combine(chains[i & 1], value)
    return combine(*chains)


def _across_quad(value: Float32, combine: Combine) -> Float32:
    for distance in (1, 2):
        value = combine(value, Float32(cute.arch.shuffle_sync_bfly(value, distance)))
    return value
