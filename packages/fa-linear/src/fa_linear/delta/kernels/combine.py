"""Applies the affine maps of a sequence's segments in order, in fp32: the state at each split.

A block takes eight value columns of one head. A thread finds four key rows of them over its
group's part of the terms, while its next part of a matrix is on the way.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import load, registers, shared_base, store, store_if
from fa_linear._toolkit.primitives.scalar import divide, select, thread_index
from fa_linear.delta.kernels.chunk_scan import BoundaryStates
from fa_linear.delta.kernels.layouts import SplitPoint
from fa_linear.delta.kernels.predicated import load_or_zero
from fa_linear.delta.kernels.problem import DeltaProblem

_THREADS = 256
_COLUMNS, _ROWS = 8, 4
_MOST_TERMS_IN_FLIGHT = 16
_PARTIAL_BYTES = 4 * _THREADS * _COLUMNS * _ROWS


def combine(problem: DeltaProblem, states: BoundaryStates, stream: Any) -> None:
    config = problem.config
    delta_combine(problem, states).launch(
        grid=problem.split_count * problem.v_heads * (config.directions * config.dv // _COLUMNS),
        block=_THREADS,
        smem=_PARTIAL_BYTES + 4 * _COLUMNS * config.dk,
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def delta_combine(problem: DeltaProblem, states: BoundaryStates) -> None:
    rest, part = divide(cute.arch.block_idx()[0], problem.config.dv // _COLUMNS)
    rest, head = divide(rest, problem.v_heads)
    index, reverse = divide(rest, problem.config.directions)
    first = (index + 1) * problem.split_spacing
    whole = problem.holding(first)
    ahead = (1 - 2 * reverse) * problem.split_spacing
    # The blocks of the first split point that a scan meets serve the whole sequence.
    before = first - ahead
    if problem.is_split_at(whole, first) & ((before <= whole.first) | (before >= whole.end)):
        block = _CombineBlock(problem, _COLUMNS * part)
        matrix = registers(_ROWS * block.terms_at_once, Float32)
        block.fetch(matrix, problem.split(first, head, reverse), Int32(0))
        given = select(reverse == 0, states.initial, states.dfinal)
        block.read_state(problem.state(given, whole.sequence, head))
        split = first
        while whole.is_split_at(split):
            following = select(whole.is_split_at(split + ahead), split + ahead, split)
            block.apply(matrix, *(problem.split(at, head, reverse) for at in (split, following)))
            split += ahead


@dataclass(frozen=True)
class _CombineBlock:
    """In shared memory, the state and each group's partial sums are indexed by column and row."""

    problem: DeltaProblem
    column: Int32  # the first

    @property
    def terms_at_once(self) -> int:
        return min(self._dk // self._groups, _MOST_TERMS_IN_FLIGHT)

    def fetch(self, matrix: cute.Tensor, split: Int64, round_: Int32) -> None:
        group, row = self._place
        first = self._first_term(group, round_) * self._dk + row
        start = split + self._layout.matrix + Int64(4 * first)
        for term in range(self.terms_at_once):
            for i, value in enumerate(load(start + 4 * self._dk * term, Float32, _ROWS)):
                matrix[_ROWS * term + i] = value

    def read_state(self, source: Int64) -> None:
        for first in range(0, _COLUMNS * self._dk, _THREADS):
            row, column = divide(first + thread_index(), _COLUMNS)
            (value,) = load_or_zero(source != 0, self._in_state(source, row, column), Float32)
            store(self._state(column, row), [value])
        cute.arch.sync_threads()

    @cute.jit
    def apply(self, matrix: cute.Tensor, split: Int64, following: Int64) -> None:
        constant = self._constant(split)
        sums = registers(_COLUMNS * _ROWS, Float32, 0.0)
        rounds = self._dk // (self._groups * self.terms_at_once)
        for round_ in cutlass.range(rounds, unroll=1):
            current, is_last = matrix.load(), round_ == rounds - 1
            self.fetch(
                matrix, select(is_last, following, split), select(is_last, Int32(0), round_ + 1)
            )
            self._add_terms(sums, current, round_)
        self._store_partials(sums)
        cute.arch.sync_threads()
        self._total(constant)
        cute.arch.sync_threads()
        self._write_state(split + SplitPoint.STATE)

    def _constant(self, split: Int64) -> list[Float32]:
        own = split + self._layout.constant + Int64(4 * (self.column * self._dk + thread_index()))
        return [load(own + 4 * at, Float32)[0] for at in range(0, _COLUMNS * self._dk, _THREADS)]

    def _add_terms(self, sums: cute.Tensor, matrix: Any, round_: Int32) -> None:
        start = self._first_term(self._place[0], round_)
        for first, column in product(range(0, self.terms_at_once, 4), range(_COLUMNS)):
            values = load(self._state(column, start + first), Float32, 4)
            for (term, value), i in product(enumerate(values, first), range(_ROWS)):
                sums[_ROWS * column + i] += matrix[_ROWS * term + i] * value

    def _store_partials(self, sums: cute.Tensor) -> None:
        group, row = self._place
        for column in range(_COLUMNS):
            place = shared_base() + 4 * ((group * _COLUMNS + column) * self._dk + row)
            store(place, [sums[_ROWS * column + i] for i in range(_ROWS)])

    def _total(self, constant: list[Float32]) -> None:
        for index, total in enumerate(constant):
            own = 4 * (index * _THREADS + thread_index())
            for group in range(self._groups):
                total += load(shared_base() + own + 4 * group * _COLUMNS * self._dk, Float32)[0]
            store(self._state(0, 0) + own, [total])

    def _write_state(self, target: Int64) -> None:
        for first in range(0, 2 * self._dk, _THREADS):
            piece = first + thread_index()
            row, column = (piece >> 1) & (self._dk - 1), 4 * (piece & 1)
            values = [load(self._state(column + i, row), Float32)[0] for i in range(4)]
            if self._dk < _THREADS // 2:
                store_if(piece < 2 * self._dk, self._in_state(target, row, column), values)
            else:
                store(self._in_state(target, row, column), values)

    def _state(self, column: Int32 | int, row: Int32 | int) -> Int32:
        return shared_base() + _PARTIAL_BYTES + 4 * (column * self._dk + row)

    def _in_state(self, state: Int64, row: Int32, column: Int32) -> Int64:
        return state + Int64(4 * (row * self.problem.config.dv + self.column + column))

    def _first_term(self, group: Int32, round_: Int32) -> Int32:
        return group * (self._dk // self._groups) + round_ * self.terms_at_once

    @property
    def _place(self) -> tuple[Int32, Int32]:
        """This thread's group and first row."""
        return divide(_ROWS * thread_index(), self._dk)

    @property
    def _groups(self) -> int:
        return _THREADS * _ROWS // self._dk

    @property
    def _dk(self) -> int:
        return int(self.problem.config.dk)

    @property
    def _layout(self) -> SplitPoint:
        return SplitPoint(self._dk, self.problem.config.dv)
