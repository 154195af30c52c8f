"""Applies the affine maps of a sequence's segments in order, on the tensor cores.

A block takes 16 value columns of one head, and a warp 16 key rows of them. Here a split point's
constant is laid out as its state is, and its matrix as `matrix_place` says.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import fragment
from fa_linear._toolkit.primitives.dependent_launch import follow_previous_kernel
from fa_linear._toolkit.primitives.memory import load, registers, shared_base, store
from fa_linear._toolkit.primitives.scalar import divide, lane_index, select, thread_index
from fa_linear.delta.fused.config import DIM, SCAN_THREADS, SLICES, SPLIT_POINT
from fa_linear.delta.kernels import subtiles, two_terms
from fa_linear.delta.kernels.chunk_scan import BoundaryStates
from fa_linear.delta.kernels.layouts import SUBTILE, SUBTILE_BYTES
from fa_linear.delta.kernels.predicated import load_or_zero
from fa_linear.delta.kernels.problem import DeltaProblem
from fa_linear.streaming.vectors import assign, values_of, zeros

_OPERAND_BYTES = 2 * SUBTILE_BYTES
_STATE_BYTES = SLICES * _OPERAND_BYTES


def matrix_place(split: Int64, row: Int32 | int, column: Int32 | int, term: int) -> Int64:
    """This lane's four words of one of the two terms of a subtile, as a left operand."""
    own = (SLICES * row + column) * _OPERAND_BYTES + 16 * lane_index()
    return split + Int64(own) + (SPLIT_POINT.matrix + term * SUBTILE_BYTES)


def combine(problem: DeltaProblem, states: BoundaryStates, stream: Any) -> None:
    fused_combine(problem, states).launch(
        grid=problem.split_count * problem.v_heads * (problem.config.directions * SLICES),
        block=SCAN_THREADS,
        smem=2 * _STATE_BYTES,
        min_blocks_per_mp=2,
        preferred_smem_carveout=25,  # or the DSL asks a GPU for it while compiling
        use_pdl=True,
        stream=stream,
    )


@cute.kernel
def fused_combine(problem: DeltaProblem, states: BoundaryStates) -> None:
    follow_previous_kernel(True)
    rest, part = divide(cute.arch.block_idx()[0], SLICES)
    rest, head = divide(rest, problem.v_heads)
    order, reverse = divide(rest, problem.config.directions)
    # The blocks of the first split point that a scan meets serve the whole sequence.
    first = select(reverse == 0, order + 1, problem.split_count - order) * problem.split_spacing
    whole = problem.holding(first)
    ahead = (1 - 2 * reverse) * problem.split_spacing
    before = first - ahead
    if problem.is_split_at(whole, first) & ((before <= whole.first) | (before >= whole.end)):
        # In reverse, the summary has begun with the given gradient.
        given = problem.state(states.initial, whole.sequence, head)
        given = select(reverse == 0, given, problem.split(first, head, 1) + SPLIT_POINT.STATE)
        split = first + reverse * ahead
        block = _MapApplier(SUBTILE * part, registers(8 * SLICES, Int32), zeros(8))
        block.begin(
            given, problem.split(select(whole.is_split_at(split), split, first), head, reverse)
        )
        stage = Int32(0)
        while whole.is_split_at(split):
            following = select(whole.is_split_at(split + ahead), split + ahead, split)
            here = problem.split(split, head, reverse)
            block.apply(stage, here, problem.split(following, head, reverse))
            split += ahead
            stage ^= 1


@dataclass(frozen=True)
class _MapApplier:
    column: Int32  # the first
    # This warp's rows of the next map.
    matrix: cute.Tensor
    constant: cute.Tensor

    def begin(self, state: Int64, split: Int64) -> None:
        for term in range(SLICES):
            self._fetch(split, term)
        self._fetch_constant(split)
        pairs = (load_or_zero(state != 0, place, Float32, 2) for place in self._places(state))
        self._share(Int32(0), [value for pair in pairs for value in pair])

    def apply(self, stage: Int32, split: Int64, following: Int64) -> None:
        constant = values_of(self.constant)
        self._fetch_constant(following)
        sums = fragment.accumulator(3 * SUBTILE, 0.0)
        for term in range(SLICES):
            words = values_of(self.matrix)[8 * term : 8 * term + 8]
            state = two_terms.load(self._state(stage, term), subtiles.right)
            two_terms.add_product(sums, (words[:4], words[4:]), state)
            self._fetch(following, term)
        parts = zip(*(subtiles.elements(sums, i) for i in range(3)), constant, strict=True)
        values = [sum(part[1:], part[0]) for part in parts]
        for i, place in enumerate(self._places(split + SPLIT_POINT.STATE)):
            store(place, values[2 * i : 2 * i + 2])
        self._share(stage ^ 1, values)

    def _fetch(self, split: Int64, term: int) -> None:
        for part in range(2):
            place = matrix_place(split, thread_index() >> 5, term, part)
            for i, word in enumerate(load(place, Int32, 4)):
                self.matrix[8 * term + 4 * part + i] = word

    def _fetch_constant(self, split: Int64) -> None:
        places = self._places(split + SPLIT_POINT.constant)
        assign(self.constant, [value for place in places for value in load(place, Float32, 2)])

    def _share(self, stage: Int32, values: list[Float32]) -> None:
        two_terms.store(self._state(stage, thread_index() >> 5), two_terms.split(values))
        cute.arch.sync_threads()

    def _places(self, state: Int64) -> list[Int64]:
        """Of this thread's elements, two at a time."""
        row = SUBTILE * (thread_index() >> 5) + fragment.own_row(0)
        own = state + Int64(4 * (row * DIM + self.column + fragment.own_column()))
        return [own + 4 * (8 * fragment.half(i) * DIM + fragment.column(i)) for i in range(0, 8, 2)]

    def _state(self, stage: Int32, term: Int32 | int) -> Int32:
        return shared_base() + stage * _STATE_BYTES + term * _OPERAND_BYTES
