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

from fa_linear._toolkit.primitives.dependent_launch import follow_previous_kernel
from fa_linear._toolkit.primitives.scalar import divide, select, warp_index
from fa_linear.delta.kernels.chunk_scan import BoundaryStates, ChunkScan, ScanTensors
from fa_linear.delta.kernels.combine import combine
from fa_linear.delta.kernels.layouts import SUBTILE
from fa_linear.delta.kernels.problem import DeltaProblem

Directions = tuple[bool, ...]  # for each, whether it is the reverse
FORWARDS, IN_REVERSE = (False,), (True,)


def scan_sequences(
    kind: type[ChunkScan],
    problem: DeltaProblem,
    tensors: ScanTensors,
    states: BoundaryStates,
    stream: Any,
) -> None:
    _find_split_states(kind, problem, tensors, states, stream)
    scan(kind, directions_of(problem), problem, tensors, states, stream)


@cute.jit
def _find_split_states(
    kind: Constexpr[type[ChunkScan]],
    problem: DeltaProblem,
    tensors: ScanTensors,
    states: BoundaryStates,
    stream: Any,
) -> None:
    if problem.split_count > 0:
        _summarize(kind, problem, tensors, stream)
        combine(problem, states, stream)


def _summarize(
    kind: type[ChunkScan], problem: DeltaProblem, tensors: ScanTensors, stream: Any
) -> None:
    config = problem.config
    kernel = delta_summarize(kind, problem, tensors, kind.sources_of(problem, tensors))
    columns = config.directions * (config.dv + config.dk)
    _launch(kernel, kind, problem, problem.split_count, columns, stream)


def scan(
    kind: type[ChunkScan],
    directions: Directions,
    problem: DeltaProblem,
    tensors: ScanTensors,
    states: BoundaryStates,
    stream: Any,
    *more_sources: Any,
) -> None:
    sources = kind.sources_of(problem, tensors, *more_sources)
    kernel = delta_scan(kind, directions, problem, tensors, sources, states)
    segments = problem.sequences.count + problem.split_count
    _launch(kernel, kind, problem, segments, len(directions) * problem.config.dv, stream)


def _launch(
    kernel: Any,
    kind: type[ChunkScan],
    problem: DeltaProblem,
    segments: Int32,
    columns: int,
    stream: Any,
) -> None:
    threads, shared_bytes = kind.resources(problem.config)
    kernel.launch(
        grid=segments * problem.v_heads * (columns // problem.config.scan_columns),
        block=threads,
        smem=shared_bytes,
        min_blocks_per_mp=1,
        use_pdl=problem.config.overlaps_launches,
        stream=stream,
    )


def directions_of(problem: DeltaProblem) -> Directions:
    return FORWARDS + IN_REVERSE if problem.config.backward else FORWARDS


def _place(
    problem: DeltaProblem, directions: Directions, columns: int
) -> tuple[Int32, Int32, Int32, Int32]:
    """This warp's segment, direction, head and first column. Neighbouring blocks share keys."""
    width = problem.config.scan_columns
    rest, part = divide(cute.arch.block_idx()[0], columns // width)
    rest, head = divide(rest, problem.v_heads)
    segment, direction = divide(rest, len(directions))
    return segment, direction, head, part * width + SUBTILE * warp_index()


@cute.kernel
def delta_summarize(
    kind: Constexpr[type[ChunkScan]], problem: DeltaProblem, tensors: ScanTensors, sources: Any
) -> None:
    follow_previous_kernel(problem.config.overlaps_launches)
    columns = problem.config.dv + problem.config.dk
    index, direction, head, column = _place(problem, directions_of(problem), columns)
    split = (index + 1) * problem.split_spacing
    whole = problem.holding(split)
    if problem.is_split_at(whole, split):
        segment = problem.back_to_split(whole, split)
        forwards = kind(problem, tensors, sources, segment, head, column, True)
        backwards = replace(forwards, segment=problem.up_to_split(whole, split), reverse=True)
        either(directions_of(problem), direction, forwards.summarize, backwards.summarize)


@cute.kernel
def delta_scan(
    kind: Constexpr[type[ChunkScan]],
    directions: Constexpr[Directions],
    problem: DeltaProblem,
    tensors: ScanTensors,
    sources: Any,
    states: BoundaryStates,
) -> None:
    follow_previous_kernel(problem.config.overlaps_launches)
    index, direction, head, column = _place(problem, directions, problem.config.dv)
    # The segments that begin at a split point come first, then those that begin a sequence.
    from_split = index < problem.split_count
    split = select(from_split, index + 1, 0) * problem.split_spacing
    number = select(from_split, problem.holding(split).sequence.number, index - problem.split_count)
    whole = problem.numbered(number)
    segment = problem.up_to_split(whole, select(from_split, split, whole.first))
    if problem.is_split_at(whole, split) | (index >= problem.split_count):
        forwards = kind(problem, tensors, sources, segment, head, column, False)
        backwards = replace(forwards, reverse=True)
        scans = partial(forwards.scan, states), partial(backwards.scan, states)
        either(directions, direction, *scans)


@cute.jit
def either(
    directions: Constexpr[Directions],
    direction: Int32,
    forwards: Callable[[], None],
    backwards: Callable[[], None],
) -> None:
    if cutlass.const_expr(directions == FORWARDS):
        forwards()
    elif cutlass.const_expr(directions == IN_REVERSE):
        backwards()
    else:
        if direction == 0:
            forwards()
        else:
            backwards()
