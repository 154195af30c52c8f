"""Inverts a chunk's triangular system, whose rows are the earlier tokens and whose diagonal is 1.

The subtiles on the diagonal are inverted by substitution in fp32. The others follow from products,
whose operands are each the sum of two bf16, so that only the result's own rounding matters.
"""

from collections.abc import Iterator

from cutlass import BFloat16, Float32, Int32, cute

from fa_linear._toolkit.primitives import fragment
from fa_linear._toolkit.primitives.memory import load, store
from fa_linear._toolkit.primitives.scalar import lane_index, select
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.config import SOLVE_PITCH
from fa_linear.delta.kernels.layouts import SUBCHUNKS, SUBTILE
from fa_linear.delta.kernels.subtiles import SubtileMath, Words

_TERMS = SubtileMath(BFloat16)

Operand = tuple[Words, Words]  # the rounded values, and what the rounding left


def store_system(system: Int32, earlier: Int32, later: Int32 | int, values: list[Float32]) -> None:
    for i, place in enumerate(_own_pairs(system, earlier, later)):
        store(place, values[2 * i : 2 * i + 2])


def invert_diagonal(system: Int32, subtile: Int32) -> None:
    """Each half of a warp replaces a subtile of the diagonal by its inverse, a row to a lane."""
    corner, row = _corner(system, subtile, subtile), lane_index() & 15
    inverse = [select(row == i, Float32(1), 0.0) for i in range(SUBTILE)]
    for known in range(SUBTILE):
        for start in range((known + 1) & ~3, SUBTILE, 4):
            entries = load(corner + known * SOLVE_PITCH + 4 * start, Float32, 4)
            for i in range(max(start, known + 1), start + 4):
                inverse[i] -= inverse[known] * entries[i - start]
    cute.arch.sync_warp()
    for start in range(0, SUBTILE, 4):
        store(corner + row * SOLVE_PITCH + 4 * start, inverse[start : start + 4])


def row_of_inverse(system: Int32, earlier: int) -> Iterator[tuple[int, list[Float32]]]:
    """After `invert_diagonal`, a warp finds one row's subtiles. Each comes with its column."""
    places = _own_pairs(system, earlier, earlier)
    values = [value for place in places for value in load(place, Float32, 2)]
    yield earlier, values
    found = []
    for later in range(earlier + 1, SUBCHUNKS):
        found.append(_two_terms(values))
        rights = (_right(system, between, later) for between in range(earlier, later))
        total = _sum_of_products(list(zip(found, rights, strict=True)))
        values = _sum_of_products([(_two_terms([-x for x in total]), _right(system, later, later))])
        yield later, values


def _sum_of_products(pairs: list[tuple[Operand, Operand]]) -> list[Float32]:
    total = fragment.accumulator(SUBTILE, 0.0)
    for left_part, right_part in ((1, 0), (0, 1), (0, 0)):
        for left, right in pairs:
            _TERMS.multiply(total, 0, left[left_part], right[right_part])
    return subtiles.elements(total, 0)


def _right(system: Int32, earlier: int, later: int) -> Operand:
    own = (
        _corner(system, earlier, later)
        + fragment.own_column() * SOLVE_PITCH
        + 4 * fragment.own_row(0)
    )
    offsets = [row * SOLVE_PITCH + 4 * column for column in (0, 8) for row in (0, 1, 8, 9)]
    return _two_terms([load(own + offset, Float32)[0] for offset in offsets])


def _two_terms(values: list[Float32]) -> Operand:
    rounded = _TERMS.narrow(values)
    rests = [value - near for value, near in zip(values, _TERMS.widen(rounded), strict=True)]
    return rounded, _TERMS.narrow(rests)


def _own_pairs(system: Int32, earlier: Int32 | int, later: Int32 | int) -> list[Int32]:
    """Where this thread's elements of a subtile are, two at a time."""
    own = _corner(system, earlier, later) + fragment.own_row(0) * SOLVE_PITCH
    own += 4 * fragment.own_column()
    return [
        own + 8 * fragment.half(i) * SOLVE_PITCH + 4 * fragment.column(i) for i in range(0, 8, 2)
    ]


def _corner(system: Int32, earlier: Int32 | int, later: Int32 | int) -> Int32:
    return system + SUBTILE * (earlier * SOLVE_PITCH + 4 * later)
