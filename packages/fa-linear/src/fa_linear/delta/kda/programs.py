"""The launches of KDA's forward and backward. Their arguments extend the delta rule's."""

from dataclasses import fields
from typing import Any

from cutlass import Float32, Int64, cute

from fa_linear._toolkit.primitives.symbolic import current_stream
from fa_linear.delta.kda.config import KdaConfig
from fa_linear.delta.kda.gradients import gradients
from fa_linear.delta.kda.prepare import prepare
from fa_linear.delta.kda.problem import KdaProblem
from fa_linear.delta.kda.scan import KdaScan
from fa_linear.delta.kernels.chunk_scan import BoundaryStates, ScanTensors
from fa_linear.delta.kernels.gradients import DeltaGradientTensors
from fa_linear.delta.kernels.problem import DeltaProblem
from fa_linear.delta.kernels.programs import Program, begin, common_arguments, symbolic_rows
from fa_linear.delta.kernels.scan import scan_sequences


def forward_program(config: KdaConfig) -> Program:
    @cute.jit
    def forward(*arguments: Any) -> None:
        common, rest = begin(config, arguments)
        out, g, beta, scale, initial, final, stream = rest
        problem = _with_gates(common, g, beta, scale)
        prepare(problem, stream)
        tensors, states = ScanTensors(out, None, Int64(0)), BoundaryStates(initial, Int64(0), final)
        scan_sequences(KdaScan, problem, tensors, states, stream)

    own = (symbolic_rows(config, config.dv), *_symbolic_gates(), Int64(0), Int64(0))
    return forward, (*common_arguments(config), *own, current_stream())


def backward_program(config: KdaConfig) -> Program:
    @cute.jit
    def backward(*arguments: Any) -> None:
        common, rest = begin(config, arguments)
        dq, dk, dv, dout, dg, dbeta, checkpoints, initial, dfinal, dinitial = rest[:-4]
        g, beta, scale, stream = rest[-4:]
        problem = _with_gates(common, g, beta, scale)
        prepare(problem, stream)
        tensors = ScanTensors(dv, dout, checkpoints)
        scan_sequences(KdaScan, problem, tensors, BoundaryStates(initial, dfinal, dinitial), stream)
        gradients(problem, tensors, DeltaGradientTensors(dq, dk, dg, dbeta), stream)

    rows = (symbolic_rows(config, dim) for dim in (config.dk, config.dk, config.dv, config.dv))
    own = (*rows, *(Int64(0) for _ in range(6)), *_symbolic_gates())
    return backward, (*common_arguments(config), *own, current_stream())


def _with_gates(problem: DeltaProblem, g: Int64, beta: Int64, scale: Float32) -> KdaProblem:
    common = {field.name: getattr(problem, field.name) for field in fields(problem)}
    return KdaProblem(**common, g=g, beta=beta, scale=scale)


def _symbolic_gates() -> tuple[Int64, Int64, Float32]:
    return Int64(0), Int64(0), Float32(1)
