"""Inverts a chunk's triangular system, whose rows are the earlier tokens and whose diagonal is 1.

The subtiles on the diagonal are inverted by substitution in fp32. The others follow from products,
whose operands are each the sum of two bf16, so that only the result's own rounding matters.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from cutlass import Float32, Int32, cute

from fa_linear._toolkit.primitives import fragment
from fa_linear._toolkit.primitives.memory import load, store
from fa_linear._toolkit.primitives.scalar import lane_index, select
from fa_linear.delta.kernels import subtiles, two_terms
from fa_linear.delta.kernels.layouts import (
    SUBCHUNKS,
    SUBTILE,
    SUBTILE_BYTES,
    SystemLayout,
    triangle_offset,
)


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

    def row_of_inverse(self, earlier: int) -> Iterator[tuple[int, list[Float32]]]:
        """After `invert_diagonal`, a warp finds one row's subtiles. Each comes with its column."""
        found = two_terms.load(self._terms(earlier, earlier), subtiles.left)
        yield earlier, two_terms.joined(found)
        # Each subtile goes into all later sums at once, which keeps the chain of products short.
        sums = {
            later: fragment.accumulator(SUBTILE, 0.0) for later in range(earlier + 1, SUBCHUNKS)
        }
        for column in sums:
            for later in range(column, SUBCHUNKS):
                two_terms.add_product(sums[later], found, self._right(column - 1, later))
            total = two_terms.split([-x for x in subtiles.elements(sums[column], 0)])
            product = fragment.accumulator(SUBTILE, 0.0)
            two_terms.add_product(product, total, self._right(column, column))
            values = subtiles.elements(product, 0)
            yield column, values
            if column + 1 < SUBCHUNKS:
                found = two_terms.split(values)

    def _right(self, earlier: int, later: int) -> two_terms.Operand:
        return two_terms.load(self._terms(earlier, later), subtiles.right)

    def _square(self, subtile: Int32) -> Int32:
        return self.address + SystemLayout.SQUARES + subtile * SystemLayout.SQUARE_BYTES

    def _terms(self, earlier: Int32 | int, later: Int32 | int) -> Int32:
        return self.address + 2 * triangle_offset(earlier, later)
