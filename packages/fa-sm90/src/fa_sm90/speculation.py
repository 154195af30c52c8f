"""An online softmax that spares most steps their maximum, by guessing that the old one will do."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cutlass import Boolean, Float32, Int32, cute

from fa_sm90._toolkit.attention.forward_pass import QueryFragment
from fa_sm90._toolkit.attention.softmax import OnlineSoftmax, across_quad, own_sums, sum_across_quad
from fa_sm90._toolkit.primitives import fragment
from fa_sm90._toolkit.primitives.memory import registers
from fa_sm90._toolkit.primitives.scalar import larger, log2, pinned, ptx

# Probabilities may grow to this, the last power of 2 in fp16.
MAX_PROB = 2.0**15
# Up to this they can be scaled back: its reciprocal is a normal fp32.
MAX_RECOVERABLE = 2.0**120

_PAIRWISE = "{}.rn.bf16x2 {{$w0}}, {{$r0}}, {{$r1}};"


@dataclass(frozen=True)
class SpeculatingSoftmax(OnlineSoftmax):
    """A key may dominate its row without moving `row_max`, and its probability is then rounded.

    The output is divided by a sum with that rounding in it, so the row still returns that value.
    """

    dtype: Any  # of the probabilities, as they meet V
    rounding: (
        cute.Tensor
    )  # what that adds to the two rows' sums: a pair of bf16, to spare a register

    @staticmethod
    def of(softmax: OnlineSoftmax, dtype: Any) -> "SpeculatingSoftmax":
        return SpeculatingSoftmax(**vars(softmax), dtype=dtype, rounding=registers(1, Int32, 0))

    def exponentiate(self, scores: cute.Tensor, factor: Float32) -> None:
        super().exponentiate(scores, factor)
        self._rescale_rounding()

    def prepare_to_speculate(self) -> Boolean:
        """After `exponentiate`. Says whether `guess` may take the next scores."""
        self._spread_row_sums()
        return self.is_large() == 0

    def guess(self, scores: cute.Tensor, row_terms: Any, sums: cute.Tensor) -> None:
        """Probabilities against the old `row_max`, and this thread's `sums` of them.

        `row_terms` are still to be added to the scores.
        """
        self._to_probs(scores, self.score.to_exponent, row_terms)
        for half, added in enumerate(own_sums(scores)):
            sums[half] = pinned(added)  # or LLVM would add them up again in each branch

    def are_minor(self, sums: cute.Tensor) -> Boolean:
        """Whether no row of the warp has met keys that outweigh all before them."""
        is_minor = (sums[0] <= 4.0 * self.row_sum[0]) & (sums[1] <= 4.0 * self.row_sum[1])
        return Boolean(cute.arch.vote_all_sync(is_minor & (sums[0] + sums[1] <= MAX_PROB)))

    def add(self, sums: cute.Tensor) -> None:
        for half in range(2):
            self.row_sum[half] = pinned(self.row_sum[half] + sums[half])

    def add_dominant(self, sums: cute.Tensor, probs: cute.Tensor) -> None:
        """Also count the rounding of this thread's largest probability in each row."""
        self.add(sums)
        self._spread_row_sums()
        largest = [_largest_prob(probs, half) for half in range(2)]
        added = _pair([Float32(self.dtype(x)) - x for x in largest])
        self.rounding[0] = ptx(_PAIRWISE.format("add"), self.rounding[0], added, results=(Int32,))

    def raise_row_max(self, probs: cute.Tensor) -> None:
        """Move `row_max` to each row's largest probability, if that is above 1."""
        for half in range(2):
            tile_max = across_quad(_largest_prob(probs, half), cute.arch.fmax)
            tile_max = cute.arch.fmax(tile_max, 1.0)
            self.correction[half] = cute.arch.rcp_approx(tile_max)
            self.row_max[half] += log2(tile_max)
            self.row_sum[half] *= self.correction[half]
        fragment.scale_rows(probs, [self.correction[0], self.correction[1]])
        self._rescale_rounding()
        self._spread_row_sums()

    def _divisor(self, half: int, row_sum: Float32) -> Float32:
        bits = self.rounding[0] & -(1 << 16) if half else self.rounding[0] << 16
        return row_sum + sum_across_quad(Float32(bits.bitcast(Float32)))

    def _rescale_rounding(self) -> None:
        factors = _pair([self.correction[0], self.correction[1]])
        self.rounding[0] = ptx(_PAIRWISE.format("mul"), self.rounding[0], factors, results=(Int32,))

    def _spread_row_sums(self) -> None:
        """So that a thread can tell the row's sum from its own part."""
        for half in range(2):
            self.row_sum[half] = 0.25 * sum_across_quad(self.row_sum[half])


@dataclass(frozen=True)
class SpeculatingFragment(QueryFragment):
    """Knows which steps may speculate, and what is done to their scores first."""

    softmax: SpeculatingSoftmax
    entry: Any = None  # of a step under a block mask

    @staticmethod
    def of(rows: QueryFragment, dtype: Any) -> "SpeculatingFragment":
        return SpeculatingFragment(
            **vars(replace(rows, softmax=SpeculatingSoftmax.of(rows.softmax, dtype)))
        )

    def exact_step(self, scores: cute.Tensor, first_key: Int32) -> Boolean:
        """Says whether the next step may speculate."""
        self.cap_and_mask(scores, first_key)
        self.softmax.exponentiate(scores, self.softmax.update_row_max(scores))
        may_speculate = self.softmax.prepare_to_speculate()
        if not self._has_alibi:
            return may_speculate
        return may_speculate & (
            self._leaves_diagonal(first_key) | (self.softmax.needs_rescale() == 0)
        )

    def raise_row_max(self, probs: cute.Tensor, first_key: Int32) -> Boolean:
        """After a guess that has outgrown `row_max`. Says the same."""
        self.softmax.raise_row_max(probs)
        return self._leaves_diagonal(first_key) if self._has_alibi else Boolean(True)

    def suits_speculation(self, first_key: Int32, keys: int) -> Boolean:
        is_covered = self.common.covers(first_key, keys)
        if not self._splits_alibi:
            return is_covered
        apart = self.queries[0].position.base - first_key - fragment.own_column()
        is_one_sided = (apart > fragment.column(keys // 2 - 1)) | (apart < -8)
        return is_covered & cute.arch.vote_all_sync(is_one_sided)

    def speculate(
        self, scores: cute.Tensor, first_key: Int32, sums: cute.Tensor, cells: Sequence[int] = ()
    ) -> None:
        """As `SpeculatingSoftmax.guess`, for a step that suits it and has these partial `cells`."""
        row_terms = self._modify(scores, first_key)
        for cell in cells:  # in one basic block, the exponentials hide the tests of the bits
            self.bits.hide_keys_of_cell(scores, cell)
        self.softmax.guess(scores, row_terms, sums)

    def _modify(self, scores: cute.Tensor, first_key: Int32) -> Any:
        """Returns what is still to be added to each row."""
        if not self._splits_alibi:
            self.cap_and_modify(scores, first_key)
            return None
        self.softmax.score.cap(scores)
        return self.modifiers.add_column_terms(scores, self.indices(scores, first_key))

    def _leaves_diagonal(self, first_key: Int32) -> Boolean:
        """Towards it, ALiBi gives every step larger scores. Under a block mask steps ascend."""
        is_before = cute.arch.vote_all_sync(first_key <= self.queries[0].position.base)
        return Boolean(is_before if self.bits is None else is_before == 0)

    @property
    def _has_alibi(self) -> bool:
        return self.modifiers is not None and self.modifiers.has_alibi

    @property
    def _splits_alibi(self) -> bool:
        return self.modifiers is not None and self.modifiers.adds_only_alibi


def are_within(sums: cute.Tensor, limit: float) -> Boolean:
    return Boolean(cute.arch.vote_all_sync(sums[0] + sums[1] <= limit))


def _pair(values: list[Float32]) -> Int32:
    return ptx("cvt.rn.bf16x2.f32 {$w0}, {$r1}, {$r0};", *values, results=(Int32,))


def _largest_prob(probs: cute.Tensor, half: int) -> Float32:
    """Their bits have their order, and one instruction takes the largest of three integers."""
    bits = [probs[i].bitcast(Int32) for i in fragment.row_elements(probs, half)]
    return Float32(functools.reduce(larger, bits).bitcast(Float32))
