"""Finds the state, and in the backward its gradient too, at each split point."""

from functools import partial
from typing import Any

from cutlass import Constexpr, cute

from fa_linear._toolkit.primitives.scalar import divide, warp_index
from fa_linear.delta.fused.combine import combine
from fa_linear.delta.fused.scan import FusedScan
from fa_linear.delta.kernels.chunk_scan import BoundaryStates, ScanTensors
from fa_linear.delta.kernels.layouts import SUBTILE
from fa_linear.delta.kernels.problem import DeltaProblem
from fa_linear.delta.kernels.scan import directions_of, either


@cute.jit
def find_split_states(
    kind: Constexpr[type[FusedScan]],
    problem: DeltaProblem,
    tensors: ScanTensors,
    states: BoundaryStates,
    stream: Any,
) -> None:
    if problem.split_count > 0:
        _summarize(kind, problem, tensors, states, stream)
        combine(problem, states, stream)


def _summarize(
    kind: type[FusedScan],
    problem: DeltaProblem,
    tensors: ScanTensors,
    states: BoundaryStates,
    stream: Any,
) -> None:
    threads, shared_bytes = kind.resources(problem.config)
    fused_summarize(kind, problem, tensors, kind.sources_of(problem, tensors), states).launch(
        grid=problem.split_count * problem.v_heads * problem.config.directions,
        block=threads,
        smem=shared_bytes,
        min_blocks_per_mp=1,
        use_pdl=True,
        stream=stream,
    )


@cute.kernel
def fused_summarize(
    kind: Constexpr[type[FusedScan]],
    problem: DeltaProblem,
    tensors: ScanTensors,
    sources: Any,
    states: BoundaryStates,
) -> None:
    """The gradient's blocks take longer, so they come first."""
    # Released early, the blocks of `combine` would crowd onto the few idle multiprocessors.
    cute.arch.griddepcontrol_wait()
    rest, head = divide(cute.arch.block_idx()[0], problem.v_heads)
    order, index = divide(rest, problem.split_count)
    split = (index + 1) * problem.split_spacing
    whole, column = problem.holding(split), SUBTILE * warp_index()
    if problem.is_split_at(whole, split):
        before = kind(
            problem, tensors, sources, problem.back_to_split(whole, split), head, column, True
        )
        after = kind(
            problem, tensors, sources, problem.up_to_split(whole, split), head, column, True
        )
        gradient = partial(after.summarize_gradient, states)
        either(directions_of(problem), 1 - order, before.find_map, gradient)
