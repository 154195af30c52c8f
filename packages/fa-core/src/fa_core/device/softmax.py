"""Scores, the online softmax, and its gradient. Exponents are in base 2 throughout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Float32, cute

from fa_core.device import strip
from fa_core.device.inputs import Inputs
from fa_core.device.memory import registers
from fa_core.device.scalar import LOG2_E, exp2, lane_index, pinned, select

# A masked score is -inf, and must stay so when it is scaled, even by a scale of 0.
_SMALLEST_SCALE = 1e-30
# Finite, so that a row that has seen no key yet never computes inf - inf.
LOWEST_SHIFT = -3e38
# Weights may grow to 2 ** 8, well within fp16, before the accumulator is rescaled.
_SHIFT_SLACK = 8.0
# Without a look at the maximum they may grow to this, the last power of 2 in fp16.
_MOST_WEIGHT = 2.0**15


@dataclass(frozen=True)
class Score:
    """From q.k to an exponent: `cap`, then the mask, then times `to_exponent`."""

    to_exponent: Float32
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
        strip.narrow(exact, weights)


def cap_derivative(capped: Float32) -> Float32:
    return cute.arch.fmax(1.0 - capped * capped, 0.0)


def score_gradients(slopes: cute.Tensor, dweights: cute.Tensor, delta: list[Float32]) -> None:
    """Turn dP into dS in place, given the delta of each."""
    for i, mean in enumerate(delta):
        dweights[i] = slopes[i] * (dweights[i] - mean)


@dataclass(frozen=True)
class OnlineSoftmax:
    """The state of a thread's two rows. A weight is `2 ** (exponent - shift)`."""

    score: Score
    shift: cute.Tensor
    total: cute.Tensor  # of this thread's columns only, until `finish`
    decay: cute.Tensor  # what the last `advance` did to the earlier weights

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

    def advance(self, scores: cute.Tensor) -> None:
        """Move the shift to suit these masked scores."""
        for half in range(2):
            elements = strip.row_elements(scores, half)
            top = _across_quad(_fold([scores[i] for i in elements], cute.arch.fmax), cute.arch.fmax)
            top, old = top * self.score.to_exponent, self.shift[half]
            self.shift[half] = select(top > old + _SHIFT_SLACK, top, old)
            self.decay[half] = exp2(old - self.shift[half])

    def exponentiate(self, scores: cute.Tensor) -> None:
        """After `advance`, turn the scores into weights in place."""
        for half, added in enumerate(self._to_weights(scores)):
            self.total[half] = pinned(self.total[half] * self.decay[half] + added)

    def try_exponentiate(self, scores: cute.Tensor) -> Boolean:
        """The same without `advance` or `rescale`, in the hope that the shift still suits.

        Says whether it did for the whole warp. If not, the scores are lost and the state is kept.
        """
        sums = self._to_weights(scores)
        suits = Boolean(cute.arch.vote_all_sync(sums[0] + sums[1] <= _MOST_WEIGHT))
        for half, added in enumerate(sums):
            self.total[half] = pinned(self.total[half] + select(suits, added, 0.0))
        return suits

    def has_moved(self) -> Boolean:
        """Whether the last `advance` moved the shift of any row of this warp."""
        return Boolean(cute.arch.vote_any_sync((self.decay[0] < 1.0) | (self.decay[1] < 1.0)))

    @cute.jit
    def rescale(self, output: cute.Tensor) -> None:
        """Bring the accumulator to the last `advance`'s shift, which seldom moves."""
        if self.has_moved():
            strip.scale_rows(output, [self.decay[0], self.decay[1]])

    def finish(self) -> tuple[list[Float32], list[Float32]]:
        """Each row's normalising factor and its lse."""
        factors, lses = [], []
        for half in range(2):
            total = sum_across_quad(self.total[half])
            factors.append(select(total == 0.0, Float32(0), cute.arch.rcp_approx(total)))
            log_total = cute.math.log2(total, approx=True, ftz=True)
            lses.append((self.shift[half] + log_total) * (1 / LOG2_E))
        return factors, lses

    def _to_weights(self, scores: cute.Tensor) -> list[Float32]:
        """In place. Returns this thread's sum for each of its rows."""
        for i in range(cute.size(scores)):
            scores[i] = exp2(self.score.exponent(scores[i], self.shift[strip.half(i)]))
        return [_fold([scores[i] for i in strip.row_elements(scores, h)], _add) for h in range(2)]


def sum_across_quad(value: Float32) -> Float32:
    return _across_quad(value, _add)


Combine = Callable[[Float32, Float32], Float32]


def _add(a: Float32, b: Float32) -> Float32:
    return a + b


def _fold(values: list[Float32], combine: Combine) -> Float32:
    """Reduce in two independent chains, to hide the latency of each step."""
    chains = values[:2]
    for i, value in enumerate(values[2:]):
        chains[i & 1] = combine(chains[i & 1], value)
    return combine(*chains)


def _across_quad(value: Float32, combine: Combine) -> Float32:
    for distance in (1, 2):
        value = combine(value, Float32(cute.arch.shuffle_sync_bfly(value, distance)))
    return value
