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
from .inputs import Inputs
from .softmax import Score


class Query(NamedTuple):
    """What is known of one row of the scores. The fields of absent modifiers are None."""

    exists: Boolean
    position: Int32
    bias: Any  # the address of its row
    dbias: Any
    slope: Any
    bits: Any
    statistics: Any  # the address of those that the forward leaves for the backward


class Cell(NamedTuple):
    query: Query
    key: Int32  # within the sequence
    keys: Span


@dataclass(frozen=True)
class Modifiers:
    given: KernelModifiers
    to_exponent: Float32
    rows: Int32  # of q, for each entry of the batch

    @staticmethod
    def split(
        inputs: Inputs, features: Features, arguments: tuple[Any, ...]
    ) -> tuple[Score, Any, tuple[Any, ...]]:
        """The softmax's score, the modifiers that the arguments begin with if any, and the rest."""
        score, count = Score.of(inputs, features.softcap), len(KernelModifiers._fields)
        if not features.modified:
            return score, None, arguments
        given = KernelModifiers(*arguments[:count])
        modifiers = Modifiers(given, score.to_exponent, inputs.q.shape[1])
        return replace(score, to_exponent=None), modifiers, arguments[count:]

    def query(self, queries: Span, key_count: Int32, head: Int32, row: Int32) -> Query:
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
        return Query(row < queries.length, position, bias, dbias, slope, bits, statistics)

    def to_exponents(self, scores: cute.Tensor, cells: list[Cell]) -> None:
        """Scale capped scores, and add the bias and ALiBi.

        Each rounding is spelt out: beside a large bias, the backward must repeat the forward's.
        """
        for i, cell in enumerate(cells):
            bias, addend = None if cell.query.bias is None else self._bias(cell), Float32(0)
            is_flag = bias is not None and self.given.bias.element_type is Uint8
            if bias is not None and not is_flag:
                addend = rounded_product(Float32(bias), LOG2_E)
            if cell.query.slope is not None:
                distance = cute.math.absf(Float32(cell.query.position - cell.key))
                addend = cute.math.fma(-cell.query.slope, distance, addend)
            exponent = Float32(cute.math.fma(scores[i], self.to_exponent, addend))
            scores[i] = select(bias != 0, exponent, -Float32.inf) if is_flag else exponent

    def drop(self, weights: cute.Tensor, cells: list[Cell]) -> None:
        """The forward applies `boost` to its output instead."""
        if self.given.seed is not None:
            for i, cell in enumerate(cells):
                weights[i] = select(self._keeps(cell), weights[i], 0.0)

    def weights_and_slopes(
        self, exponents: cute.Tensor, caps: Any, cells: list[Cell], weights: cute.Tensor
    ) -> None:
        """As `Score.weights_and_slopes`, from masked exponents and the derivatives of the cap.

        A slope is negative if its weight was dropped. Where dbias needs the weight apart from the
        cap's derivative, a slope is the two side by side, in 16 bits each.
        """
        exact = registers(cute.size(exponents), Float32)
        for i, cell in enumerate(cells):
            shift, log_total = load(cell.query.statistics, Float32, 2)
            exponent = exponents[i] - shift - select(cell.query.exists, log_total, Float32.inf)
            exact[i] = signed = exp2(select(exponent > 0.0, Float32(0), exponent))
            if self.given.seed is not None:
                keeps = self._keeps(cell)
                exact[i] = select(keeps, signed * self.given.boost, 0.0)
                signed = select(keeps, signed, -signed)
            if caps is None:
                exponents[i] = signed
            elif self.given.dbias is None:
                exponents[i] = signed * caps[i]
            else:
                exponents[i] = _side_by_side(signed, caps[i], weights.element_type)
        fragment.narrow(exact, weights)

    def score_gradients(
        self,
        slopes: cute.Tensor,
        dweights: cute.Tensor,
        cells: list[Cell],
        delta: list[Float32],
        pair: Any,
    ) -> None:
        """As `softmax.score_gradients`, and add to dbias. `pair` is a dtype if slopes are pairs."""
        for i, (cell, mean) in enumerate(zip(cells, delta, strict=True)):
            slope, cap = (slopes[i], None) if pair is None else _apart(slopes[i], pair)
            dweight = dweights[i]
            if self.given.seed is not None:
                dweight = select(slope > 0.0, dweight * self.given.boost, 0.0)
                slope = cute.arch.fmax(slope, -slope)
            dscore = slope * (dweight - mean)
            if cell.query.dbias is not None:
                _add_to_dbias(cell, dscore)
            dweights[i] = dscore if cap is None else dscore * cap

    def _bias(self, cell: Cell) -> Any:
        kind = self.given.bias.element_type
        # A key past the sequence is masked afterwards, so any address in the tensor will do.
        column = smaller(cell.keys.start + cell.key, self.given.bias.shape[3] - 1)
        return load(cell.query.bias + Int64(column) * (kind.width // 8), kind)[0]

    def _keeps(self, cell: Cell) -> Boolean:
        bits = dropout.weight_bits(cell.query.bits, Uint32(cell.key), Uint32)
        return Boolean(bits >= Uint32(self.given.threshold))


def _add_to_dbias(cell: Cell, dscore: Float32) -> None:
    cute.arch.inline_ptx(
        "red.relaxed.gpu.global.add.f32 [{$r0}], {$r1};",
        read_only_args=[cell.query.dbias + 4 * Int64(cell.keys.start + cell.key), dscore],
        predicate=cell.query.exists & (cell.key < cell.keys.length) & (dscore != 0.0),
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
