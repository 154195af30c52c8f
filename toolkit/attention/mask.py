"""Causality, windows and `key_range`: row `i` of a sequence sees its keys `[lo(i), hi(i))`."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32, cute

from ..primitives import fragment
from ..primitives.memory import address_of, load
from ..primitives.scalar import (
    INT_MAX,
    clamp,
    lane_index,
    larger,
    ptx,
    select,
    smaller,
    warp_max,
    warp_min,
)
from ..primitives.sequences import Span
from .inputs import AttentionInputs

_ROWS_AT_ONCE = 64  # whose key ranges a warp with few registers can load


class Interval(NamedTuple):
    lo: Int32
    hi: Int32

    @property
    def is_empty(self) -> Boolean:
        return self.lo >= self.hi

    def covers(self, start: Int32, count: int) -> Boolean:
        return (self.lo <= start) & (start + count <= self.hi)

    def meets(self, start: Int32, count: int) -> Boolean:
        return (self.lo < start + count) & (start < self.hi)

    def where(self, condition: Boolean, other: "Interval") -> "Interval":
        return Interval(select(condition, self.lo, other.lo), select(condition, self.hi, other.hi))


def no_keys() -> Interval:
    return Interval(Int32(INT_MAX), Int32(0))


def warp_hull(intervals: list[Interval]) -> Interval:
    """The smallest interval that holds all of this warp's. Empty ones must be `no_keys()`."""
    lows, highs = zip(*intervals, strict=True)
    return Interval(
        warp_min(functools.reduce(smaller, lows)), warp_max(functools.reduce(larger, highs))
    )


def warp_intersection(intervals: list[Interval]) -> Interval:
    lows, highs = zip(*intervals, strict=True)
    return Interval(
        warp_max(functools.reduce(larger, lows)), warp_min(functools.reduce(smaller, highs))
    )


@dataclass(frozen=True)
class IntervalMask:
    left: Int32
    right: Int32
    key_range: Any
    has_gaps: Constexpr[bool]  # a block mask or a bias may hide any of these keys

    @staticmethod
    def of(inputs: AttentionInputs, has_gaps: bool = False) -> "IntervalMask":
        return IntervalMask(inputs.window_left, inputs.window_right, inputs.key_range, has_gaps)

    def sees_nothing(self, keys: Interval, lse: Float32) -> Boolean:
        return keys.is_empty | (lse == -Float32.inf) if self.has_gaps else keys.is_empty

    def keys_of(self, row: Int32, queries: Span, key_count: Int32) -> Interval:
        """What a row of a sequence with at least one row sees. Rows past its end see nothing."""
        position = row + key_count - queries.length
        lo = larger(position - self.left, 0)
        hi = smaller(position + self.right + 1, key_count)
        if self.key_range is not None:
            token = queries.token(row)
            bounds = address_of(self.key_range, queries.batch, token)
            lo = larger(lo, load(bounds, Int32)[0])
            hi = smaller(hi, load(bounds + 4, Int32)[0])
        return Interval(lo, hi).where((lo < hi) & (row < queries.length), no_keys())

    def keys_of_run(
        self, rows: Interval, most: int, queries: Span, key_count: Int32
    ) -> list[Interval]:
        """What a run of up to `most` rows sees, shared out among the lanes of a warp."""
        last = smaller(rows.hi, queries.length) - 1
        probes = [smaller(rows.lo + i + lane_index(), last) for i in range(0, most, 32)]
        return [self.keys_of(row, queries, key_count) for row in probes]

    @cute.jit
    def hull_of_run(
        self, rows: Interval, most: Constexpr[int], queries: Span, key_count: Int32
    ) -> Interval:
        """The hull of what a run of rows sees. A whole warp calls this."""
        if cutlass.const_expr(self.key_range is None or most <= _ROWS_AT_ONCE):
            return warp_hull(self.keys_of_run(rows, most, queries, key_count))
        lo, hi = no_keys()
        for ahead in cutlass.range(0, most, 32, unroll=1):
            (seen,) = self.keys_of_run(Interval(rows.lo + ahead, rows.hi), 32, queries, key_count)
            lo, hi = smaller(lo, seen.lo), larger(hi, seen.hi)
        return warp_hull([Interval(lo, hi)])

    def rows_near(self, keys: Interval, query_count: Int32, key_count: Int32) -> Interval:
        """Rows whose window meets these keys. `key_range` may rule out more."""
        offset = query_count - key_count
        return Interval(
            clamp(keys.lo + offset - self.right, 0, query_count),
            clamp(keys.hi + offset + self.left, 0, query_count),
        )


def mask_by_row(scores: cute.Tensor, rows: list[Interval], first_key: Int32) -> None:
    """Set to -inf what the two rows of this thread do not see, where columns are keys."""
    for half, keys in enumerate(rows):
        lo, hi = (_own_columns_before(bound - first_key) for bound in keys)
        elements = fragment.row_elements(scores, half)
        for first in range(0, len(elements), 32):
            # One bit a column: the compiler turns these tests into predicates eight at a time.
            seen = _bits_from(lo - first) & ~_bits_from(hi - first)
            for bit, i in enumerate(elements[first : first + 32]):
                scores[i] = select(((seen >> bit) & 1) != 0, scores[i], -Float32.inf)


def mask_by_column(scores: cute.Tensor, lows: Int32, counts: Int32, first_key: Int32) -> None:
    """The same where rows are keys, and the queries' intervals are arrays in shared memory."""
    keys = [first_key + fragment.own_row(half) for half in range(2)]
    for first in range(0, cute.size(scores), 4):
        offset = 4 * (fragment.own_column() + fragment.column(first))
        lo, count = load(lows + offset, Int32, 2), load(counts + offset, Int32, 2)
        for i in range(first, first + 4):
            seen = Uint32(keys[fragment.half(i)] - lo[i & 1]) < Uint32(count[i & 1])
            scores[i] = select(seen, scores[i], -Float32.inf)


def _own_columns_before(column: Int32) -> Int32:
    ahead = column - fragment.own_column()
    return 2 * (ahead >> 3) + smaller(ahead & 7, 2)


def _bits_from(bit: Int32) -> Int32:
    # PTX defines shifts past the width, and LLVM does not.
    return ptx("shl.b32 {$w0}, -1, {$r0};", larger(bit, 0), results=(Int32,))
