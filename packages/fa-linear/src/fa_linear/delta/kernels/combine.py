"""Applies the affine maps between a sequence's cuts in order, in fp32, to find the state at each.

A block takes eight value columns of one head, and a thread one key row.
"""

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from fa_core.device.memory import load, registers, shared_base, store
from fa_core.device.scalar import divide, select, thread_index
from fa_linear.delta.kernels.lanes import load_or_zero
from fa_linear.delta.kernels.layouts import Cut
from fa_linear.delta.kernels.problem import Problem
from fa_linear.delta.kernels.walk import Ends

_COLUMNS = 8
_TERMS_IN_FLIGHT = 64


def combine(problem: Problem, ends: Ends, stream: Any) -> None:
    variant = problem.variant
    delta_combine(problem, ends).launch(
        grid=problem.cut_count * problem.v_heads * (variant.directions * variant.dv // _COLUMNS),
        block=variant.dk,
        smem=4 * _COLUMNS * variant.dk,
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def delta_combine(problem: Problem, ends: Ends) -> None:
    rest, part = divide(cute.arch.block_idx()[0], problem.variant.dv // _COLUMNS)
    rest, head = divide(rest, problem.v_heads)
    index, reverse = divide(rest, problem.variant.directions)
    first = (index + 1) * problem.cut_spacing
    whole = problem.holding(first)
    ahead = (1 - 2 * reverse) * problem.cut_spacing
    # The blocks of the first cut that a scan meets serve the whole sequence.
    before = first - ahead
    if whole.is_cut_at(first) & ((before <= whole.first) | (before >= whole.end)):
        given = select(reverse == 0, ends.initial, ends.dfinal)
        state = _read_state(problem, problem.state(given, whole.sequence, head), part)
        cut = first
        while whole.is_cut_at(cut):
            _apply(problem, state, problem.cut(cut, head, reverse), part)
            cut += ahead


def _own_columns(problem: Problem, state: Int64, part: Int32) -> Int64:
    return state + Int64(4 * (thread_index() * problem.variant.dv + part * _COLUMNS))


def _read_state(problem: Problem, source: Int64, part: Int32) -> cute.Tensor:
    state, own = registers(_COLUMNS, Float32), _own_columns(problem, source, part)
    for column in range(_COLUMNS):
        state[column] = load_or_zero(source != 0, own + 4 * column, Float32)[0]
    return state


@cute.jit
def _apply(problem: Problem, state: cute.Tensor, cut: Int64, part: Int32) -> None:
    dk, layout = problem.variant.dk, Cut(problem.variant.dk, problem.variant.dv)
    cute.arch.sync_threads()
    _write(shared_base() + 4 * _COLUMNS * thread_index(), state)
    cute.arch.sync_threads()
    own = cut + Int64(4 * thread_index())
    constant = own + layout.constant + Int64(4 * dk * _COLUMNS * part)
    for column in cutlass.range_constexpr(_COLUMNS):
        state[column] = load(constant + 4 * dk * column, Float32)[0]
    for first in cutlass.range(0, dk, _TERMS_IN_FLIGHT, unroll=1):
        matrix = own + layout.matrix + Int64(4 * dk * first)
        _add_terms(state, matrix, 4 * dk, shared_base() + 4 * _COLUMNS * first)
    _write(_own_columns(problem, cut + Cut.STATE, part), state)


def _add_terms(state: cute.Tensor, matrix: Int64, pitch: int, before: Int32) -> None:
    weights = [load(matrix + term * pitch, Float32)[0] for term in range(_TERMS_IN_FLIGHT)]
    for term, weight in enumerate(weights):
        for first in range(0, _COLUMNS, 4):
            for i, value in enumerate(load(before + 4 * (_COLUMNS * term + first), Float32, 4)):
                state[first + i] += weight * value


def _write(address: Int32 | Int64, state: cute.Tensor) -> None:
    for first in range(0, _COLUMNS, 4):
        store(address + 4 * first, [state[first + i] for i in range(4)])
