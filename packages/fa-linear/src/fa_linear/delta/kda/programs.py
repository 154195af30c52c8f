"""The launches of KDA's forward and backward. Their arguments extend the delta rule's."""

from typing import Any

from cutlass import cute

from fa_linear._toolkit.primitives.symbolic import current_stream
from fa_linear.delta.kda.config import KdaConfig
from fa_linear.delta.kda.gradients import gradients
from fa_linear.delta.kda.prepare import prepare
from fa_linear.delta.kda.problem import KdaProblem
from fa_linear.delta.kda.scan import KdaScan
from fa_linear.delta.kernels.programs import (
    Program,
    backward_arguments,
    begin_backward,
    begin_forward,
    forward_arguments,
    symbolic_gates,
)
from fa_linear.delta.kernels.scan import scan_sequences


def forward_program(config: KdaConfig) -> Program:
    @cute.jit
    def forward(*arguments: Any) -> None:
        problem, tensors, states = begin_forward(config, KdaProblem, arguments)
        prepare(problem, arguments[-1])
        scan_sequences(KdaScan, problem, tensors, states, arguments[-1])

    return forward, forward_arguments(config)


def backward_program(config: KdaConfig) -> Program:
    @cute.jit
    def backward(*arguments: Any) -> None:
        common, tensors, states, results = begin_backward(config, arguments)
        problem, stream = KdaProblem.of(common, *arguments[-4:-1]), arguments[-1]
        prepare(problem, stream)
        scan_sequences(KdaScan, problem, tensors, states, stream)
        gradients(problem, tensors, results, stream)

    return backward, (*backward_arguments(config), *symbolic_gates(), current_stream())
