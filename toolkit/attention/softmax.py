"""Scores, the online softmax, and its gradient. Exponents are in base 2 throughout."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Float32, cute

from ..primitives import fragment
from ..primitives.branches import keep_branch
from ..primitives.memory import registers
from ..primitives.scalar import (
    LOG2_E,
    across_lanes,
    exp2,
    lane_index,
    log2,
    pinned,
    ptx,
    rounded_product,
    select,
)
from .inputs import AttentionInputs

# A masked score is -inf, and must stay so when it is scaled, even by a scale of 0.
_SMALLEST_SCALE = 1e-30
# Finite, so that a row that has seen no key yet never computes inf - inf.
LOWEST_ROW_MAX = -3e38
# Probabilities may grow to 2 ** 8, well within fp16, before the accumulator is rescaled.
_RESCALE_THRESHOLD = 8.0
# `row_max` is a rounded product. Beyond this, a fused multiply-add would expose that rounding.
_LARGE_ROW_MAX = 2.0**11
# Exponents of 2: of a tile's largest FP8 probability, and of the most that a row's sum may become.
_FP8_PEAK, _FP8_DEEPEST_FALL = 8.0, 64.0


@dataclass(frozen=True)
class ScoreTransform:
    """From q.k to an exponent: `cap`, the modifiers, the mask, then times `to_exponent`."""

    to_exponent: Float32
    to_tanh: Any

    @staticmethod
    def of(inputs: AttentionInputs, softcap: bool) -> "ScoreTransform":
        """`inputs.scale` is not negative: the launcher moves its sign into q."""
        if softcap:
            return ScoreTransform(inputs.softcap * LOG2_E, inputs.scale / inputs.softcap)
        scale = inputs.scale * LOG2_E
        return ScoreTransform(
            select(scale < _SMALLEST_SCALE, Float32(_SMALLEST_SCALE), scale), None
        )

    def times(self, factor: Float32) -> "ScoreTransform":
        """For scores that are still to be multiplied by a factor that is not negative."""
        if self.to_tanh is not None:
            return ScoreTransform(self.to_exponent, self.to_tanh * factor)
        return ScoreTransform(cute.arch.fmax(self.to_exponent * factor, _SMALLEST_SCALE), None)

    def cap(self, scores: cute.Tensor) -> None:
        if self.to_tanh is not None:
            for i in range(cute.size(scores)):
                scores[i] = cute.math.tanh(scores[i] * self.to_tanh, approx=True)

    def exponent(self, score: Float32, lse: Float32) -> Float32:
        return Float32(cute.math.fma(score, self.to_exponent, -lse))

    def recompute_probs(self, scores: cute.Tensor, lse: list[Float32], probs: cute.Tensor) -> None:
        """Recompute P, given the lse of each score.

        `scores` is left holding the scaled probs: P times the derivative of the cap, if any.
        """
        exact = registers(cute.size(scores), Float32)
        for i, row_lse in enumerate(lse):
            score = scores[i]
            exact[i] = scores[i] = exp2(self.exponent(score, row_lse))
            if self.to_tanh is not None:
                scores[i] = exact[i] * cap_derivative(score)
        fragment.narrow(exact, probs)


def cap_derivative(capped: Float32) -> Float32:
    return cute.arch.fmax(1.0 - capped * capped, 0.0)


@dataclass(frozen=True)
class OnlineSoftmax:
    """The state of a thread's two rows. An unnormalised probability is `2 ** (exponent - row_max)`.

    `row_max` may lag behind the true maximum, but follows any key that outweighs all before it.
    That key's probability is then 1, which survives rounding to 16 bits, so a row that one key
    dominates returns that key's value.
    """

    score: ScoreTransform
    row_max: cute.Tensor
    row_sum: cute.Tensor  # this thread's part: the row's is the sum over its quad
    correction: cute.Tensor  # what the last move of `row_max` did to the earlier probabilities

    @staticmethod
    def start(score: ScoreTransform, sink: Any = None) -> "OnlineSoftmax":
        """A sink is a key that came first and has no value."""
        row_max, row_sum = Float32(LOWEST_ROW_MAX), Float32(0)
        if sink is not None:
            exponent = sink * LOG2_E
            row_max = cute.arch.fmax(exponent, row_max)
            row_sum = select((lane_index() & 3) == 0, exp2(exponent - row_max), 0.0)
        state = (registers(2, Float32, value) for value in (row_max, row_sum, Float32(1)))
        return OnlineSoftmax(score, *state)

    def update_row_max(self, scores: cute.Tensor) -> Any:
        """Move `row_max` to suit these masked scores. Returns the factor for `exponentiate`."""
        for half in range(2):
            tile_max, old = largest_score(scores, half) * self.score.to_exponent, self.row_max[half]
            wanted = select(tile_max > self.ceiling(half), tile_max, old)
            self.row_max[half] = across_quad(wanted, cute.arch.fmax)
            self.correction[half] = exp2(old - self.row_max[half])
        return self._scale_if_large(scores)

    def ceiling(self, half: int) -> Float32:
        """The largest exponent in this thread's part of a row for which `row_max` may stay."""
        slack = cute.arch.fmin(cute.arch.fmax(log2(self.row_sum[half]), 0.0), _RESCALE_THRESHOLD)
        return self.row_max[half] + slack

    def is_large(self) -> Boolean:
        """Whether a `row_max` of this warp is so large that products must be rounded as it was."""
        sizes = [cute.math.absf(self.row_max[half]) for half in range(2)]
        return Boolean(cute.arch.vote_any_sync(cute.arch.fmax(*sizes) > _LARGE_ROW_MAX))

    def exponentiate(self, scores: cute.Tensor, factor: Float32) -> None:
        """After `update_row_max`, turn the scores into probabilities in place."""
        self._to_probs(scores, factor)
        for half, added in enumerate(own_sums(scores)):
            self.row_sum[half] = pinned(self.row_sum[half] * self.correction[half] + added)

    def needs_rescale(self) -> Boolean:
        """Whether the last step moved any `row_max` of this warp."""
        return Boolean(
            cute.arch.vote_any_sync((self.correction[0] < 1.0) | (self.correction[1] < 1.0))
        )

    @cute.jit
    def rescale(self, output: cute.Tensor) -> None:
        """Bring the accumulator to the last step's `row_max`, which seldom moves."""
        if self.needs_rescale():
            if cutlass.const_expr(cute.size(output) <= 64):  # a larger one would then spill
                keep_branch()
            fragment.scale_rows(output, [self.correction[0], self.correction[1]])

    def finish(self) -> tuple[list[Float32], list[Float32]]:
        """Each row's normalising factor and its lse."""
        factors, lses = [], []
        for half in range(2):
            row_sum = sum_across_quad(self.row_sum[half])
            factors.append(normaliser(self._divisor(half, row_sum)))
            lses.append(natural_lse(self.row_max[half], row_sum))
        return factors, lses

    def statistics(self, half: int) -> list[Float32]:
        """A row's maximum and the logarithm of its sum, which a large lse cannot both hold."""
        row_sum = sum_across_quad(self.row_sum[half])
        return [self.row_max[half], select(row_sum == 0.0, Float32(0), log2(row_sum))]

    def _divisor(self, half: int, row_sum: Float32) -> Float32:
        """Of the output."""
        return row_sum

    def _to_probs(self, scores: cute.Tensor, factor: Float32, row_terms: Any = None) -> None:
        shifts = [-self.row_max[half] for half in range(2)]
        if row_terms is not None:
            shifts = [cute.math.fma(x, factor, y) for x, y in zip(row_terms, shifts, strict=True)]
        for i in range(cute.size(scores)):
            scores[i] = exp2(cute.math.fma(scores[i], factor, shifts[fragment.half(i)]))

    @cute.jit
    def _scale_if_large(self, scores: cute.Tensor) -> Float32:
        """Round each product as `row_max` was rounded. Returns the factor that is left."""
        factor = self.score.to_exponent
        if self.is_large():
            keep_branch()
            _scale_rounding(scores, factor)
            factor = Float32(1)
        return factor


@dataclass(frozen=True)
class Fp8Softmax(OnlineSoftmax):
    """e4m3 spans too little for a row's probabilities, so each tile's largest is made 2 ** 8.

    `row_max` therefore falls as well as rises, and every step has a correction.
    """

    def update_row_max(self, scores: cute.Tensor) -> Any:
        fmax = cute.arch.fmax
        for half in range(2):
            old, tile_max = self.row_max[half], _row_fold(scores, half, fmax)
            wanted = _sum_rounded_up(rounded_product(tile_max, self.score.to_exponent), -_FP8_PEAK)
            lowest = _sum_rounded_up(old, log2(self.row_sum[half]) - _FP8_DEEPEST_FALL)
            self.row_max[half] = across_quad(fmax(fmax(wanted, lowest), LOWEST_ROW_MAX), fmax)
            self.correction[half] = exp2(old - self.row_max[half])
        return self._scale_if_large(scores)

    def exponentials(self, scores: cute.Tensor, factor: Float32) -> cute.Tensor:
        """As `exponentiate`, but not in place."""
        probs = registers(cute.size(scores), Float32)
        for i in range(cute.size(scores)):
            probs[i] = pinned(cute.math.fma(scores[i], factor, -self.row_max[fragment.half(i)]))
        for i in range(cute.size(scores)):
            probs[i] = exp2(probs[i])
        for half in range(2):
            added = _row_fold(probs, half, operator.add)
            self.row_sum[half] = pinned(self.row_sum[half] * self.correction[half] + added)
        return probs


def _sum_rounded_up(a: Float32, b: Float32 | float) -> Float32:
    """Beside a huge score, rounding to nearest could double the distance that is asked for."""
    return ptx("add.rp.f32 {$w0}, {$r0}, {$r1};", a, Float32(b), results=(Float32,))


def _scale_rounding(scores: cute.Tensor, factor: Float32) -> None:
    for i in range(cute.size(scores)):
        scores[i] = rounded_product(scores[i], factor)


def normaliser(row_sum: Float32) -> Float32:
    """A row that has seen no key gets an output of 0."""
    return select(row_sum == 0.0, Float32(0), cute.arch.rcp_approx(row_sum))


def natural_lse(row_max: Float32, row_sum: Float32) -> Float32:
    return (row_max + log2(row_sum)) * (1 / LOG2_E)


def any_is_large(lses: list[Float32]) -> Boolean:
    """Whether any of the warp's has too few digits to give back its row's probabilities."""
    sizes = [select(lse == -Float32.inf, Float32(0), cute.math.absf(lse)) for lse in lses]
    largest = functools.reduce(cute.arch.fmax, sizes)
    return Boolean(cute.arch.vote_any_sync(largest * LOG2_E > _LARGE_ROW_MAX))


def largest_score(scores: cute.Tensor, half: int) -> Float32:
    """In this thread's part of a row. For sm100, ptxas takes three values an instruction."""
    return _row_fold(scores, half, cute.arch.fmax)


def own_sums(probs: cute.Tensor) -> list[Float32]:
    """Of this thread's part of its two rows."""
    return [_row_fold(probs, half, operator.add) for half in range(2)]


def sum_across_quad(value: Float32) -> Float32:
    return across_quad(value, operator.add)


Combine = Callable[[Float32, Float32], Float32]


def _row_fold(scores: cute.Tensor, half: int, combine: Combine) -> Float32:
    """Reduce this thread's part of a row in two chains, to hide the latency of each step."""
    values = [scores[i] for i in fragment.row_elements(scores, half)]
    chains = values[:2]
    for i, value in enumerate(values[2:]):
        chains[i & 1] = combine(chains[i & 1], value)
    return combine(*chains)


def across_quad(value: Float32, combine: Combine) -> Float32:
    return across_lanes(value, combine, (1, 2))
