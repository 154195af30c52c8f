"""Inverts a chunk's triangular system, whose rows are the earlier tokens and whose diagonal is 1.

The subtiles on the diagonal are inverted by substitution in fp32. The others follow from products,
whose operands are each the sum of two bf16, so that only the result's own rounding matters.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from cutlass import Float32, Int32, cute

from fa_linear._toolkit.primitives import fragment
from fa_linear._toolkit.primitives.memory import load, store
from fa_linear._toolkit.primitives.scalar import lane_index, select, smaller
from fa_linear.delta.kernels import subtiles, two_terms
from fa_linear.delta.kernels.branches import only_if
from fa_linear.delta.kernels.layouts import (
    SUBCHUNKS,
    SUBTILE,
    SUBTILE_BYTES,
    SystemLayout,
    triangle_offset,
)

WriteSubtile = Callable[[Int32, list[Float32]], None]  # given its column


@dataclass(frozen=True)
class System:
    """In shared memory, as a `SystemLayout`."""

    address: Int32

    def store_diagonal(self, subtile: Int32, values: list[Float32]) -> None:
        own = self._square(subtile) + fragment.own_row(0) * SystemLayout.PITCH
        own += 4 * fragment.own_column()
        for i in range(0, 8, 2):
            offset = 8 * fragment.half(i) * SystemLayout.PITCH + 4 * fragment.column(i)
            store(own + offset, values[i : i + 2])

    def store_above_diagonal(self, earlier: Int32, later: Int32, values: list[Float32]) -> None:
        two_terms.store(self._terms(earlier, later), two_terms.split(values))

    @cute.jit
    def store(self, earlier: Int32, later: Int32, values: list[Float32]) -> None:
        if earlier == later:
            self.store_diagonal(earlier, values)
        else:
            self.store_above_diagonal(earlier, later, values)

    def invert_diagonal(self, subtile: Int32) -> None:
        """Each half of a warp inverts a subtile, a row to a lane."""
        square, row = self._square(subtile), lane_index() & 15
        inverse = [select(row == i, Float32(1), 0.0) for i in range(SUBTILE)]
        for known in range(SUBTILE):
            for start in range((known + 1) & ~3, SUBTILE, 4):
                entries = load(square + known * SystemLayout.PITCH + 4 * start, Float32, 4)
                for i in range(max(start, known + 1), start + 4):
                    inverse[i] -= inverse[known] * entries[i - start]
        own = self._terms(subtile, subtile) + 16 * row
        for side in range(2):
            for i, words in enumerate(two_terms.split(inverse[8 * side : 8 * side + 8])):
                store(own + i * SUBTILE_BYTES + side * 2 * subtiles.QUARTER_BYTES, words)

    def invert_row(self, earlier: Int32, write: WriteSubtile) -> None:
        """After `invert_diagonal`, a warp finds one row's subtiles. All rows share their code."""
        found = two_terms.load(self._terms(earlier, earlier), subtiles.left)
        write(earlier, two_terms.joined(found))
        sums = [fragment.accumulator(SUBTILE, 0.0) for _ in range(SUBCHUNKS - 1)]
        only_if(earlier + 1 < SUBCHUNKS, partial(self._find_next, earlier, found, sums, write))

    def _find_next(
        self, column: Int32, found: two_terms.Operand, sums: list[cute.Tensor], write: WriteSubtile
    ) -> None:
        """A subtile goes into the sums of all later columns at once, which shortens the chain."""
        for ahead, total in enumerate(sums, 1):
            later = smaller(column + ahead, SUBCHUNKS - 1)  # a sum past the last is not used
            two_terms.add_product(total, found, self._right(column, later))
        negated = two_terms.split([-x for x in subtiles.elements(sums[0], 0)])
        product = fragment.accumulator(SUBTILE, 0.0)
        two_terms.add_product(product, negated, self._right(column + 1, column + 1))
        values = subtiles.elements(product, 0)
        write(column + 1, values)
        if len(sums) > 1:
            rest = partial(self._find_next, column + 1, two_terms.split(values), sums[1:], write)
            only_if(column + 2 < SUBCHUNKS, rest)

    def _right(self, earlier: Int32, later: Int32) -> two_terms.Operand:
        return two_terms.load(self._terms(earlier, later), subtiles.right)

    def _square(self, subtile: Int32) -> Int32:
        return self.address + SystemLayout.SQUARES + subtile * SystemLayout.SQUARE_BYTES

    def _terms(self, earlier: Int32 | int, later: Int32 | int) -> Int32:
        return self.address + 2 * triangle_offset(earlier, later)
