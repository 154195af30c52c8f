"""The kernels that scan a sequence's chunks. A block takes some value columns of one head.

`summarize` finds the affine map that leads to each split point, by scanning from the state
[0 | I] with values [v | 0]. `scan` starts from the true states and writes the results.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, cute

from fa_linear._toolkit.primitives.scalar import divide, select, warp_index
from fa_linear.delta.kernels.chunk_scan import BoundaryStates, ChunkScan, ScanTensors
from fa_linear.delta.kernels.combine import combine
from fa_linear.delta.kernels.layouts import SUBTILE
from fa_linear.delta.kernels.problem import DeltaProblem
from fa_linear.delta.kernels.warpgroup_scan import ScanTmaSources


@cute.jit
def scan_sequences(
    kind: Constexpr[type[ChunkScan]],
    problem: DeltaProblem,
    tensors: ScanTensors,
    states: BoundaryStates,
    stream: Any,
) -> None:
    if problem.split_count > 0:
        _summarize(kind, problem, tensors, stream)
        combine(problem, states, stream)
    _scan(kind, problem, tensors, states, stream)


def _summarize(
    kind: type[ChunkScan], problem: DeltaProblem, tensors: ScanTensors, stream: Any
) -> None:
    config = problem.config
    kernel = delta_summarize(kind, problem, tensors, _sources(problem, tensors))
    _launch(kernel, problem, problem.split_count, config.dv + config.dk, stream)


def _scan(
    kind: type[ChunkScan],
    problem: DeltaProblem,
    tensors: ScanTensors,
    states: BoundaryStates,
    stream: Any,
) -> None:
    segments = problem.sequences.count + problem.split_count
    kernel = delta_scan(kind, problem, tensors, _sources(problem, tensors), states)
    _launch(kernel, problem, segments, problem.config.dv, stream)


def _sources(problem: DeltaProblem, tensors: ScanTensors) -> ScanTmaSources | None:
    return ScanTmaSources.of(problem, tensors) if problem.config.tuning.warpgroups else None


def _launch(kernel: Any, problem: DeltaProblem, segments: Int32, columns: int, stream: Any) -> None:
    config = problem.config
    kernel.launch(
        grid=segments * problem.v_heads * (config.directions * columns // config.scan_columns),
        block=config.scan_threads,
        smem=config.scan_bytes,
        min_blocks_per_mp=1,
        stream=stream,
    )


def _place(problem: DeltaProblem, columns: int) -> tuple[Int32, Int32, Int32, Int32]:
    """This warp's segment, direction, head and first column. Neighbouring blocks share keys."""
    width = problem.config.scan_columns
    rest, part = divide(cute.arch.block_idx()[0], columns // width)
    rest, head = divide(rest, problem.v_heads)
    segment, direction = divide(rest, problem.config.directions)
    return segment, direction, head, part * width + SUBTILE * warp_index()


@cute.kernel
def delta_summarize(
    kind: Constexpr[type[ChunkScan]], problem: DeltaProblem, tensors: ScanTensors, sources: Any
) -> None:
    index, direction, head, column = _place(problem, problem.config.dv + problem.config.dk)
    split = (index + 1) * problem.split_spacing
    whole = problem.holding(split)
    if whole.is_split_at(split):
        segment = problem.back_to_split(whole, split)
        forwards = kind(problem, tensors, sources, segment, head, column, True)
        backwards = replace(forwards, segment=problem.up_to_split(whole, split), reverse=True)
        _either(problem, direction, forwards.summarize, backwards.summarize)


@cute.kernel
def delta_scan(
    kind: Constexpr[type[ChunkScan]],
    problem: DeltaProblem,
    tensors: ScanTensors,
    sources: Any,
    states: BoundaryStates,
) -> None:
    index, direction, head, column = _place(problem, problem.config.dv)
    # The segments that begin at a split point come first, then those that begin a sequence.
    from_split = index < problem.split_count
    split = select(from_split, index + 1, 0) * problem.split_spacing
    number = select(from_split, problem.holding(split).sequence.number, index - problem.split_count)
    whole = problem.numbered(number)
    segment = problem.up_to_split(whole, select(from_split, split, whole.first))
    if whole.is_split_at(split) | (index >= problem.split_count):
        forwards = kind(problem, tensors, sources, segment, head, column, False)
        backwards = replace(forwards, reverse=True)
        _either(problem, direction, partial(forwards.scan, states), partial(backwards.scan, states))


@cute.jit
def _either(
    problem: DeltaProblem,
    direction: Int32,
    forwards: Callable[[], None],
    backwards: Callable[[], None],
) -> None:
    if cutlass.const_expr(not problem.config.backward):
        forwards()
    else:
        if direction == 0:
            forwards()
        else:
            backwards()
