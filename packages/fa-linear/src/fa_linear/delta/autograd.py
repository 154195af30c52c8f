"""Gradients of the delta rule's ops, and the way into them that costs the least host time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _AutoDispatchBelowAutograd,
)
from torch.autograd import forward_ad

from fa_core.backend import derivatives, watching
from fa_linear.delta import ops
from fa_linear.delta.ops import TENSOR_INPUTS, DeltaInputs
from fa_linear.library import library


def run(inputs: DeltaInputs) -> Sequence[Tensor]:
    """Run the forward op and return its results."""
    tensors = inputs[:TENSOR_INPUTS]
    if watching.is_unwatched(tensors) and not (
        torch.is_grad_enabled() and _any_requires_grad(*tensors)
    ):
        return ops.run_forward(*inputs)
    if (
        torch.compiler.is_compiling()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return ops.forward(*inputs)
    return _DeltaRule.apply(*inputs)  # saves eager calls a trip through the dispatcher


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        if watching.is_unwatched(arguments[:TENSOR_INPUTS]):
            results = ops.run_forward(*arguments)
        else:
            with _AutoDispatchBelowAutograd():
                results = ops.forward(*arguments)
        ctx.has_final_state = DeltaInputs._make(arguments).return_final_state
        saved = results[2 if ctx.has_final_state else 1 :]
        ctx.mark_non_differentiable(*saved)
        ctx.save_for_backward(*arguments[:TENSOR_INPUTS], *saved)
        ctx.options = arguments[TENSOR_INPUTS:]
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *rest: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        inputs = DeltaInputs._make(tensors[:TENSOR_INPUTS] + ctx.options)
        if dout is None:
            dout = inputs.v.new_zeros(inputs.v.shape)
        dfinal_state = rest[0] if ctx.has_final_state else None
        arguments = (list(tensors[TENSOR_INPUTS:]), dout, dfinal_state, *inputs)
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:
            dq, dk, dv, dg, dbeta, *dstate = ops.backward(*arguments)
        elif watching.is_unwatched((*tensors, dout, dfinal_state)):
            dq, dk, dv, dg, dbeta, *dstate = ops.run_backward(*arguments)
        else:
            with _AutoDispatchBelowAutograd():
                dq, dk, dv, dg, dbeta, *dstate = ops.backward(*arguments)
        tensor_gradients = (dq, dk, dv, dg, dbeta, None, dstate[0] if dstate else None)
        return tensor_gradients + (None,) * len(ctx.options)


def _forward_with_autograd(*arguments: Any) -> list[Tensor]:
    return list(derivatives.record(_DeltaRule, *arguments))


derivatives.register_kernel(library, ops.forward, "gated_delta_rule", _forward_with_autograd)
derivatives.refuse_double_backward(library, ops.backward, "gated_delta_rule")
