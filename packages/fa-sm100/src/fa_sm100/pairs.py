"""Arithmetic on two neighbouring fp32 values of a fragment, in one instruction for both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cutlass import Float32, cute

from fa_sm100._toolkit.primitives.scalar import exp2, ptx
from fa_sm100.tcgen05 import TensorCore, TwoFloats

Operand: TypeAlias = "Pair | Float32 | float"  # a single number stands for both


@dataclass(frozen=True)
class Pair:
    core: TensorCore
    values: TwoFloats

    def __add__(self, other: Operand) -> "Pair":
        return Pair(self.core, self.core.add_pairs(self.values, _both(other)))

    def __sub__(self, other: Operand) -> "Pair":
        return Pair(self.core, self.core.subtract_pairs(self.values, _both(other)))

    def __mul__(self, other: Operand) -> "Pair":
        return Pair(self.core, self.core.multiply_pairs(self.values, _both(other)))

    def fma(self, factor: Operand, term: Operand) -> "Pair":
        return Pair(self.core, self.core.fma_pairs(self.values, _both(factor), _both(term)))

    # The rest take an instruction for each value, but for the sign, which is free.

    def __neg__(self) -> "Pair":
        return self._each(lambda value: -value)

    def exp2(self) -> "Pair":
        return self._each(exp2)

    def at_least(self, lowest: float) -> "Pair":
        """NaN stays NaN."""
        code = "max.NaN.f32 {$w0}, {$r0}, {$r1};"
        return self._each(lambda value: ptx(code, value, Float32(lowest), results=(Float32,)))

    def bits_shifted_left(self, places: int) -> "Pair":
        code = f"shl.b32 {{$w0}}, {{$r0}}, {places};"
        return self._each(lambda value: ptx(code, value, results=(Float32,)))

    def _each(self, function: Callable[[Float32], Float32]) -> "Pair":
        return Pair(self.core, (function(self.values[0]), function(self.values[1])))


def pairs_of(core: TensorCore, values: cute.Tensor | Sequence[Float32]) -> list[Pair]:
    """Of a fragment, pair `i` lies in row `i % 2` of the thread's two."""
    count = len(values) if isinstance(values, Sequence) else cute.size(values)
    return [Pair(core, (values[i], values[i + 1])) for i in range(0, count, 2)]


def assign(fragment: cute.Tensor, pairs: Sequence[Pair]) -> None:
    for i, pair in enumerate(pairs):
        fragment[2 * i], fragment[2 * i + 1] = pair.values


def _both(operand: Operand) -> TwoFloats:
    return operand.values if isinstance(operand, Pair) else (Float32(operand), Float32(operand))
