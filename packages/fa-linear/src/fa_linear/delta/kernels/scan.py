"""The kernels that walk along a sequence. A block takes some value columns of one head.

`summarize` finds the affine map that leads to each cut, by scanning from the state [0 | I] with
values [v | 0]. `scan` starts from the true states and writes the results.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import cutlass
from cutlass import Int32, cute

from fa_linear._toolkit.primitives.scalar import divide, select, warp_index
from fa_linear.delta.kernels.layouts import SIDE
from fa_linear.delta.kernels.problem import Problem
from fa_linear.delta.kernels.walk import Ends, Streams, Walk
from fa_linear.delta.kernels.warp_walk import WarpWalk
from fa_linear.delta.kernels.warpgroup_walk import Sources, WarpgroupWalk


def summarize(problem: Problem, streams: Streams, stream: Any) -> None:
    variant = problem.variant
    kernel = delta_summarize(problem, streams, _sources(problem, streams))
    _launch(kernel, problem, problem.cut_count, variant.dv + variant.dk, stream)


def scan(problem: Problem, streams: Streams, ends: Ends, stream: Any) -> None:
    runs = problem.sequences.count + problem.cut_count
    kernel = delta_scan(problem, streams, _sources(problem, streams), ends)
    _launch(kernel, problem, runs, problem.variant.dv, stream)


def _kind(problem: Problem) -> type[Walk]:
    return WarpgroupWalk if problem.variant.tuning.warpgroups else WarpWalk


def _sources(problem: Problem, streams: Streams) -> Sources | None:
    return Sources.of(problem, streams) if problem.variant.tuning.warpgroups else None


def _launch(kernel: Any, problem: Problem, runs: Int32, columns: int, stream: Any) -> None:
    variant = problem.variant
    kernel.launch(
        grid=runs * problem.v_heads * (variant.directions * columns // variant.scan_columns),
        block=variant.scan_threads,
        smem=variant.scan_bytes,
        min_blocks_per_mp=1,
        stream=stream,
    )


def _place(problem: Problem, columns: int) -> tuple[Int32, Int32, Int32, Int32]:
    """This warp's run, direction, head and first column. Neighbouring blocks share their keys."""
    width = problem.variant.scan_columns
    rest, part = divide(cute.arch.block_idx()[0], columns // width)
    rest, head = divide(rest, problem.v_heads)
    run, direction = divide(rest, problem.variant.directions)
    return run, direction, head, part * width + SIDE * warp_index()


@cute.kernel
def delta_summarize(problem: Problem, streams: Streams, sources: Any) -> None:
    index, direction, head, column = _place(problem, problem.variant.dv + problem.variant.dk)
    cut = (index + 1) * problem.cut_spacing
    whole = problem.holding(cut)
    if whole.is_cut_at(cut):
        run = problem.back_to_cut(whole, cut)
        forwards = _kind(problem)(problem, streams, sources, run, head, column, True)
        backwards = replace(forwards, run=problem.up_to_cut(whole, cut), reverse=True)
        _either(problem, direction, forwards.summarize, backwards.summarize)


@cute.kernel
def delta_scan(problem: Problem, streams: Streams, sources: Any, ends: Ends) -> None:
    index, direction, head, column = _place(problem, problem.variant.dv)
    # The runs that begin at a cut come first, and those that begin a sequence follow.
    from_cut = index < problem.cut_count
    cut = select(from_cut, index + 1, 0) * problem.cut_spacing
    number = select(from_cut, problem.holding(cut).sequence.number, index - problem.cut_count)
    whole = problem.numbered(number)
    run = problem.up_to_cut(whole, select(from_cut, cut, whole.first))
    if whole.is_cut_at(cut) | (index >= problem.cut_count):
        forwards = _kind(problem)(problem, streams, sources, run, head, column, False)
        backwards = replace(forwards, reverse=True)
        _either(problem, direction, partial(forwards.scan, ends), partial(backwards.scan, ends))


@cute.jit
def _either(
    problem: Problem, direction: Int32, forwards: Callable[[], None], backwards: Callable[[], None]
) -> None:
    if cutlass.const_expr(not problem.variant.backward):
        forwards()
    else:
        if direction == 0:
            forwards()
        else:
            backwards()
