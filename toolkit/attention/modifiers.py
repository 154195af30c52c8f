"""Bias, ALiBi and dropout on a fragment of scores, whether its rows are queries or keys."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutlass import BFloat16, Boolean, Float32, Int32, Int64, Uint8, Uint32, cute

from fa_core.backend import dropout

from ..primitives import fragment
from ..primitives.memory import address_of, load, registers
from ..primitives.scalar import LOG2_E, exp2, ptx, rounded_product, select, smaller
from ..primitives.sequences import Span
from .arguments import KernelModifiers
from .features import Features
from .inputs import AttentionInputs
from .softmax import ScoreTransform


class ModifierRow(NamedTuple):
    """What is known of one row of the scores. The fields of absent modifiers are None."""

    exists: Boolean
    position: Int32
    bias: Any  # the address of its row
    dbias: Any
    slope: Any
    bits: Any
    statistics: Any  # the address of those that the forward leaves for the backward


class ScoreIndex(NamedTuple):
    query: ModifierRow
    key: Int32  # within the sequence
    keys: Span


@dataclass(frozen=True)
class Modifiers:
    given: KernelModifiers
    to_exponent: Float32
    rows: Int32  # of q, for each entry of the batch

    @staticmethod
    def split(
        inputs: AttentionInputs, features: Features, arguments: tuple[Any, ...]
    ) -> tuple[ScoreTransform, Any, tuple[Any, ...]]:
        """The softmax's score, the modifiers that the arguments begin with if any, and the rest."""
        score, count = ScoreTransform.of(inputs, features.softcap), len(KernelModifiers._fields)
        if not features.modified:
            return score, None, arguments
        given = KernelModifiers(*arguments[:count])
        modifiers = Modifiers(given, score.to_exponent, inputs.q.shape[1])
        return replace(score, to_exponent=None), modifiers, arguments[count:]

    def query(self, queries: Span, key_count: Int32, head: Int32, row: Int32) -> ModifierRow:
        """A row past the end borrows the last one's bias, and not a neighbour's."""
        given, token = self.given, queries.token(row)
        bias, dbias, statistics = (
            None if tensor is None else address_of(tensor, queries.batch, head, token)
            for tensor in (given.bias, given.dbias, given.statistics)
        )
        slope = bits = None
        if given.slopes is not None:
            address = address_of(given.slopes, queries.batch, queries.start, head)
            slope = load(address, Float32)[0] * LOG2_E
        if given.seed is not None:
            seed = [Uint32(given.seed[i]) for i in range(2)]
            number = Uint32(given.first_token + queries.batch * self.rows + token)
            bits = dropout.row_bits(seed, number, Uint32(head), Uint32)
        position = row + key_count - queries.length
        return ModifierRow(row < queries.length, position, bias, dbias, slope, bits, statistics)

    def to_exponents(self, scores: cute.Tensor, indices: list[ScoreIndex]) -> None:
        """Scale capped scores, and add the bias and ALiBi.

        Each rounding is spelt out: beside a large bias, the backward must repeat the forward's.
        """
        for i, index in enumerate(indices):
            bias, addend = None if index.query.bias is None else self._bias(index), Float32(0)
            is_flag = bias is not None and self.given.bias.element_type is Uint8
            if bias is not None and not is_flag:
                addend = rounded_product(Float32(bias), LOG2_E)
            if index.query.slope is not None:
                distance = cute.math.absf(Float32(index.query.position - index.key))
                addend = cute.math.fma(-index.query.slope, distance, addend)
            exponent = Float32(cute.math.fma(scores[i], self.to_exponent, addend))
            scores[i] = select(bias != 0, exponent, -Float32.inf) if is_flag else exponent

    def drop(self, probs: cute.Tensor, indices: list[ScoreIndex]) -> None:
        """The forward applies `dropout_scale` to its output instead."""
        if self.given.seed is not None:
            for i, index in enumerate(indices):
                probs[i] = select(self._keeps(index), probs[i], 0.0)

    def recompute_probs(
        self, exponents: cute.Tensor, caps: Any, indices: list[ScoreIndex], probs: cute.Tensor
    ) -> None:
        """As `ScoreTransform.recompute_probs`, from masked exponents and the cap's derivatives.

        The exponents become scaled probs, which are negative where dropout struck. Where dbias
        needs P apart from the cap's derivative, each holds the two side by side, in 16 bits each.
        """
        exact = registers(cute.size(exponents), Float32)
        for i, index in enumerate(indices):
            row_max, log_sum = load(index.query.statistics, Float32, 2)
            exponent = exponents[i] - row_max - select(index.query.exists, log_sum, Float32.inf)
            exact[i] = signed = exp2(select(exponent > 0.0, Float32(0), exponent))
            if self.given.seed is not None:
                keeps = self._keeps(index)
                exact[i] = select(keeps, signed * self.given.dropout_scale, 0.0)
                signed = select(keeps, signed, -signed)
            if caps is None:
                exponents[i] = signed
            elif self.given.dbias is None:
                exponents[i] = signed * caps[i]
            else:
                exponents[i] = _side_by_side(signed, caps[i], probs.element_type)
        fragment.narrow(exact, probs)

    def score_gradients(
        self,
        scaled_probs: cute.Tensor,
        dprobs: cute.Tensor,
        indices: list[ScoreIndex],
        delta: list[Float32],
        pair: Any,
    ) -> None:
        """As `softmax.score_gradients`, and add to dbias.

        If each scaled prob is two halves, `pair` is their dtype.
        """
        for i, (index, row_delta) in enumerate(zip(indices, delta, strict=True)):
            prob, cap = (scaled_probs[i], None) if pair is None else _apart(scaled_probs[i], pair)
            dprob = dprobs[i]
            if self.given.seed is not None:
                dprob = select(prob > 0.0, dprob * self.given.dropout_scale, 0.0)
                prob = cute.arch.fmax(prob, -prob)
            dscore = prob * (dprob - row_delta)
            if index.query.dbias is not None:
                _add_to_dbias(index, dscore)
            dprobs[i] = dscore if cap is None else dscore * cap

    def _bias(self, index: ScoreIndex) -> Any:
        kind = self.given.bias.element_type
        # A key past the sequence is masked afterwards, so any address in the tensor will do.
        column = smaller(index.keys.start + index.key, self.given.bias.shape[3] - 1)
        return load(index.query.bias + Int64(column) * (kind.width // 8), kind)[0]

    def _keeps(self, index: ScoreIndex) -> Boolean:
        bits = dropout.weight_bits(index.query.bits, Uint32(index.key), Uint32)
        return Boolean(bits >= Uint32(self.given.threshold))


def _add_to_dbias(index: ScoreIndex, dscore: Float32) -> None:
    cute.arch.inline_ptx(
        "red.relaxed.gpu.global.add.f32 [{$r0}], {$r1};",
        read_only_args=[index.query.dbias + 4 * Int64(index.keys.start + index.key), dscore],
        predicate=index.query.exists & (index.key < index.keys.length) & (dscore != 0.0),
    )


def _side_by_side(first: Float32, second: Float32, dtype: Any) -> Float32:
    exact, pair = registers(2, Float32), registers(2, dtype)
    exact[0], exact[1] = first, second
    fragment.narrow(exact, pair)
    return cute.recast_tensor(pair, Float32)[0]


def _apart(word: Float32, dtype: Any) -> tuple[Float32, Float32]:
    # In a recast of a single register, the DSL reads the low half for both elements.
    code = "{ .reg .b16 low, high; mov.b32 {low, high}, {$r0}; "
    if dtype is BFloat16:
        code += "mov.b32 {$w0}, {0, low}; mov.b32 {$w1}, {0, high}; }"
    else:
        code += "cvt.f32.f16 {$w0}, low; cvt.f32.f16 {$w1}, high; }"
    return ptx(code, word, results=(Float32, Float32))
