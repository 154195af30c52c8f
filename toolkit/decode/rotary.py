"""Rotary embedding of eight neighbouring columns of a row."""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from fa_core.backend import OPEN_SIDE

from ..primitives.memory import load, load_or, registers
from ..primitives.scalar import clamp, rounded_product, select
from .arguments import RotaryTables


@dataclass(frozen=True)
class Rotation:
    """By one position's angles. Each product is rounded, as PyTorch's are."""

    tables: RotaryTables
    offset: Int64  # of the position's row in both tables
    pairs: Int32

    @staticmethod
    def of(tables: RotaryTables, request: Int32, length: Int32, ahead: Int32) -> "Rotation":
        first = clamp(load_or(length, tables.first_positions, request), -OPEN_SIDE, OPEN_SIDE)
        position = clamp(first + ahead, 0, Int32(tables.positions) - 1)
        return Rotation(tables, Int64(position) * tables.stride, Int32(tables.pairs))

    @cute.jit
    def apply(self, values: cute.Tensor, row: Int64, column: Int32, dtype: Any) -> None:
        """`values` are those of the row from this column on."""
        if column < 2 * self.pairs:
            if self.tables.interleaved != 0:
                self._turn_neighbours(values, column, dtype)
            else:
                self._turn_halves(values, row, column, dtype)

    def _turn_neighbours(self, values: cute.Tensor, column: Int32, dtype: Any) -> None:
        cos, sin = self._angles(column >> 1, dtype)
        for i in range(4):
            real, imaginary = values[2 * i], values[2 * i + 1]
            values[2 * i] = _turned(real, -imaginary, cos[i], sin[i])
            values[2 * i + 1] = _turned(imaginary, real, cos[i], sin[i])

    def _turn_halves(self, values: cute.Tensor, row: Int64, column: Int32, dtype: Any) -> None:
        is_real = column < self.pairs
        other = select(is_real, column + self.pairs, column - self.pairs)
        others, sign = load(row + Int64(2 * other), dtype, 8), select(is_real, Float32(-1), 1.0)
        for first in (0, 4):
            cos, sin = self._angles(select(is_real, column, other) + first, dtype)
            for i in range(4):
                partner = sign * Float32(others[first + i])
                values[first + i] = _turned(values[first + i], partner, cos[i], sin[i])

    def _angles(self, pair: Int32, dtype: Any) -> list[cute.Tensor]:
        """The cosines and the sines of four pairs."""
        angles = [registers(4, Float32) for _ in range(2)]
        for table, values in zip((self.tables.cos, self.tables.sin), angles, strict=True):
            self._read(values, table + self.offset, Int64(pair), dtype)
        return angles

    @cute.jit
    def _read(self, values: cute.Tensor, row: Int64, pair: Int64, dtype: Any) -> None:
        if self.tables.are_fp32 != 0:
            load_floats(values, row + 4 * pair, Float32)
        else:
            load_floats(values, row + 2 * pair, dtype)


def load_floats(values: cute.Tensor, address: Int64, dtype: Any) -> None:
    for i, value in enumerate(load(address, dtype, cute.size(values))):
        values[i] = Float32(value)


def _turned(own: Float32, partner: Float32, cos: Float32, sin: Float32) -> Float32:
    return rounded_product(own, cos) + rounded_product(partner, sin)
