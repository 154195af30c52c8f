"""The launches of the fused kernels. They take the arguments of the programs that they replace."""

from typing import Any

from cutlass import cute

from fa_linear._toolkit.primitives.symbolic import current_stream
from fa_linear.delta.fused.config import FusedConfig
from fa_linear.delta.fused.delta_reverse_scan import DeltaReverseScan
from fa_linear.delta.fused.delta_scan import DeltaSolvingScan
from fa_linear.delta.fused.kda_reverse_scan import KdaReverseScan
from fa_linear.delta.fused.kda_scan import KdaSolvingScan
from fa_linear.delta.fused.scan import FusedScan
from fa_linear.delta.fused.summaries import find_split_states
from fa_linear.delta.kda.problem import KdaProblem
from fa_linear.delta.kernels.chunk_scan import BoundaryStates, ScanTensors
from fa_linear.delta.kernels.prepare import prepare
from fa_linear.delta.kernels.problem import GatedProblem
from fa_linear.delta.kernels.programs import (
    Program,
    backward_arguments,
    begin_backward,
    begin_forward,
    forward_arguments,
    symbolic_gates,
)
from fa_linear.delta.kernels.scan import FORWARDS, IN_REVERSE, scan


def delta_forward(config: FusedConfig) -> Program:
    run = _prepare_and_scan if config.packed else _scan_either_way

    @cute.jit
    def forward(*arguments: Any) -> None:
        run(*begin_forward(config, GatedProblem, arguments), arguments[-1])

    return forward, forward_arguments(config)


@cute.jit
def _scan_either_way(
    problem: GatedProblem, tensors: ScanTensors, states: BoundaryStates, stream: Any
) -> None:
    if problem.scan_solves == 0:
        _prepare_and_scan(problem, tensors, states, stream)
    else:
        scan(DeltaSolvingScan, FORWARDS, problem, tensors, states, stream)


def _prepare_and_scan(
    problem: GatedProblem, tensors: ScanTensors, states: BoundaryStates, stream: Any
) -> None:
    prepare(problem, stream)
    find_split_states(FusedScan, problem, tensors, states, stream)
    scan(FusedScan, FORWARDS, problem, tensors, states, stream)


def delta_backward(config: FusedConfig) -> Program:
    @cute.jit
    def backward(*arguments: Any) -> None:
        problem, tensors, states, results = begin_backward(config, arguments)
        stream = arguments[-1]
        find_split_states(FusedScan, problem, tensors, states, stream)
        scan(FusedScan, FORWARDS, problem, tensors, states, stream)
        scan(DeltaReverseScan, IN_REVERSE, problem, tensors, states, stream, results)

    return backward, (*backward_arguments(config), current_stream())


def kda_forward(config: FusedConfig) -> Program:
    @cute.jit
    def forward(*arguments: Any) -> None:
        common = (*begin_forward(config, KdaProblem, arguments), arguments[-1])
        find_split_states(KdaSolvingScan, *common)
        scan(KdaSolvingScan, FORWARDS, *common)

    return forward, forward_arguments(config)


def kda_backward(config: FusedConfig) -> Program:
    @cute.jit
    def backward(*arguments: Any) -> None:
        common, tensors, states, results = begin_backward(config, arguments)
        problem, stream = KdaProblem.of(common, *arguments[-4:-1]), arguments[-1]
        find_split_states(KdaSolvingScan, problem, tensors, states, stream)
        scan(KdaSolvingScan, FORWARDS, problem, tensors, states, stream)
        scan(KdaReverseScan, IN_REVERSE, problem, tensors, states, stream, results)

    return backward, (*backward_arguments(config), *symbolic_gates(), current_stream())
