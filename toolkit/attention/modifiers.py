"""Bias, ALiBi and dropout on a fragment of scores, whether its rows are queries or keys."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutlass import BFloat16, Boolean, Constexpr, Float32, Int32, Int64, Uint8, Uint32, cute

from fa_core.backend import dropout

from ..primitives import fragment, mma
from ..primitives.memory import address_of, load, registers
from ..primitives.scalar import LOG2_E, exp2, ptx, rounded_product, select, smaller
from ..primitives.sequences import Span
from .arguments import KernelModifiers
from .features import Features
from .inputs import AttentionInputs
from .softmax import ScoreTransform


class Offset(NamedTuple):
    """A number that neighbouring scores share but for a constant, so that they share work."""

    base: Int32
    ahead: Any = 0

    @property
    def value(self) -> Int32:
        return self.base + self.ahead


class ModifierRow(NamedTuple):
    """What is known of one row of the scores. The fields of absent modifiers are None."""

    exists: Boolean
    position: Offset
    bias: Any  # the address of its row
    dbias: Any
    slope: Any  # in the units of modified scores
    bits: Any
    statistics: Any  # the address of those that the forward leaves for the backward


class ScoreIndex(NamedTuple):
    query: ModifierRow
    key: Offset  # within the sequence
    keys: Span


@dataclass(frozen=True)
class Modifiers:
    given: KernelModifiers
    scale: Float32  # from a capped q . k to a score, which is what a bias is added to
    to_exponent: Float32  # from a modified score
    rows: Int32  # of q, for each entry of the batch
    has_aligned_bias: Constexpr[bool]

    @staticmethod
    def split(
        inputs: AttentionInputs, features: Features, arguments: tuple[Any, ...]
    ) -> tuple[ScoreTransform, Any, tuple[Any, ...]]:
        """The softmax's score, the modifiers that the arguments begin with if any, and the rest."""
        score, count = ScoreTransform.of(inputs, features.softcap), len(KernelModifiers._fields)
        if not features.modified:
            return score, None, arguments
        given, scale = KernelModifiers(*arguments[:count]), score.to_exponent / LOG2_E
        if features.bias not in ("", "bool"):
            score = replace(score, to_exponent=Float32(LOG2_E))
        fields = (given, scale, score.to_exponent, inputs.q.shape[1], features.aligned_bias)
        return score, Modifiers(*fields), arguments[count:]

    @property
    def has_alibi(self) -> bool:
        return self.given.slopes is not None

    @property
    def adds_only_alibi(self) -> bool:
        return self.has_alibi and self.given.bias is None

    def query(self, queries: Span, key_count: Int32, head: Int32, row: Offset) -> ModifierRow:
        """A row past the end borrows the last one's bias, and not a neighbour's."""
        given, token = self.given, queries.token(row.value)
        bias, dbias, statistics = (
            None if tensor is None else address_of(tensor, queries.batch, head, token)
            for tensor in (given.bias, given.dbias, given.statistics)
        )
        slope = bits = None
        if given.slopes is not None:
            address = address_of(given.slopes, queries.batch, queries.start, head)
            slope = load(address, Float32)[0] * (LOG2_E * cute.arch.rcp_approx(self.to_exponent))
        if given.seed is not None:
            seed = [Uint32(given.seed[i]) for i in range(2)]
            number = Uint32(given.first_token + queries.batch * self.rows + token)
            bits = dropout.row_part(dropout.row_bits(seed, number, Uint32(head), Uint32))
        position = Offset(row.base + key_count - queries.length, row.ahead)
        exists = row.value < queries.length
        return ModifierRow(exists, position, bias, dbias, slope, bits, statistics)

    def add_to(self, scores: cute.Tensor, indices: list[ScoreIndex], staged: Any = None) -> None:
        """Give capped scores their bias and ALiBi. `staged` is the bias in shared memory, if any.

        Each rounding is spelt out: beside a large bias, the backward must repeat the forward's.
        """
        biases = self._biases(indices, staged)
        for i, (query, key, _) in enumerate(indices):
            score = scores[i]
            if biases and self.given.bias.element_type is not Uint8:
                score = cute.math.fma(score, self.scale, Float32(biases[i]))
            if query.slope is not None:
                apart = Float32(query.position.base - key.base)
                distance = cute.math.absf(apart + Float32(query.position.ahead - key.ahead))
                score = cute.math.fma(-query.slope, distance, score)
            if biases and self.given.bias.element_type is Uint8:
                score = select(biases[i] != 0, Float32(score), -Float32.inf)
            scores[i] = score

    def add_column_terms(self, scores: cute.Tensor, indices: list[ScoreIndex]) -> list[Float32]:
        """Where all keys lie on one side of the rows, ALiBi is a column's term plus a row's.

        Returns the latter, for this thread's two rows, which have one head.
        """
        query, key, _ = indices[0]
        apart = Float32(query.position.base - key.base)
        slope = select(apart > 0.0, query.slope, -query.slope)
        for i, index in enumerate(indices):
            if index.key.ahead:
                scores[i] = cute.math.fma(slope, Float32(index.key.ahead), scores[i])
        return [-slope * (apart + Float32(indices[i].query.position.ahead)) for i in (0, 2)]

    def drop(self, probs: cute.Tensor, indices: list[ScoreIndex]) -> None:
        """The forward applies `dropout_scale` to its output instead."""
        if self.given.seed is not None:
            for i, index in enumerate(indices):
                probs[i] = select(self._keeps(index), probs[i], 0.0)

    def normalise_exactly(self, scores: cute.Tensor, indices: list[ScoreIndex]) -> None:
        """Make the rows' lse 0, by the forward's statistics. A large lse has too few digits."""
        to_score = 1 / self.to_exponent
        for i, index in enumerate(indices):
            row_max, log_sum = load(index.query.statistics, Float32, 2)
            exponent = rounded_product(scores[i], self.to_exponent) - row_max - log_sum
            scores[i] = select(exponent > 0.0, Float32(0), exponent) * to_score

    def recompute_probs(
        self,
        scores: cute.Tensor,
        lse: list[Float32],
        caps: Any,
        indices: list[ScoreIndex],
        probs: cute.Tensor,
    ) -> None:
        """As `ScoreTransform.recompute_probs`, from modified scores and the cap's derivatives.

        The scores become scaled probs, which are negative where dropout struck. Where dbias
        needs P apart from the cap's derivative, each holds the two side by side, in 16 bits each.
        """
        exact, drops = registers(cute.size(scores), Float32), self.given.seed is not None
        for i, (index, row_lse) in enumerate(zip(indices, lse, strict=True)):
            exact[i] = signed = exp2(cute.math.fma(scores[i], self.to_exponent, -row_lse))
            if drops:
                signed = select(self._keeps(index), signed, -signed)
                exact[i] = signed * self.given.dropout_scale
            if caps is None:
                scores[i] = signed
            elif self.given.dbias is None:
                scores[i] = signed * caps[i]
            else:
                scores[i] = _side_by_side(signed, caps[i], probs.element_type)
        fragment.narrow(exact, probs, clamps_negative=drops)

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
            if self.given.seed is None:
                dscore = prob * (dprobs[i] - row_delta)
            else:
                kept = Float32(cute.math.fma(dprobs[i], self.given.dropout_scale, -row_delta))
                dscore = prob * select(prob > 0.0, kept, row_delta)
            if index.query.dbias is not None:
                _add_to_dbias(index, dscore)
            dprobs[i] = dscore if cap is None else dscore * cap

    def _biases(self, indices: list[ScoreIndex], staged: Any) -> list[Any]:
        if self.given.bias is None:
            return []
        if staged is not None:
            blocks = (mma.left_block(staged, 2 * first) for first in range(0, len(indices), 8))
            return [block[i] for block in blocks for i in range(8)]
        are_pairs = self.has_aligned_bias and indices[0].query is indices[1].query
        count = 2 if are_pairs else 1
        return [value for index in indices[::count] for value in self._load_bias(index, count)]

    def _load_bias(self, index: ScoreIndex, count: int) -> list[Any]:
        kind = self.given.bias.element_type
        # A key past the sequence is masked afterwards, so any address in the tensor will do.
        last = (self.given.bias.shape[3] - 1) & -count
        column = smaller(index.keys.start + index.key.value, last)
        return load(index.query.bias + Int64(column) * (kind.width // 8), kind, count)

    def _keeps(self, index: ScoreIndex) -> Boolean:
        key = dropout.key_part(Uint32(index.key.value), Uint32)
        return Boolean(
            dropout.joined(index.query.bits, key, Uint32) >= Uint32(self.given.threshold)
        )


def _add_to_dbias(index: ScoreIndex, dscore: Float32) -> None:
    cute.arch.inline_ptx(
        "red.relaxed.gpu.global.add.f32 [{$r0}], {$r1};",
        read_only_args=[index.query.dbias + 4 * Int64(index.keys.start + index.key.value), dscore],
        predicate=index.query.exists & (index.key.value < index.keys.length) & (dscore != 0.0),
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
