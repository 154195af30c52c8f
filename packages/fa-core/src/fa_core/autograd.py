"""Gradients of the ops, and the way into them that costs the least host time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _AutoDispatchBelowAutograd
from torch.autograd import forward_ad

from fa_core import derivatives, ops
from fa_core.ops import TENSOR_INPUTS, Inputs

NAME = "fa_core attention"

_NO_GRADIENTS = (None,) * (len(Inputs._fields) - TENSOR_INPUTS)


def attend(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Run the forward op and return `(out, lse)`."""
    result: tuple[Tensor, Tensor]
    if (
        torch.compiler.is_compiling()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        result = ops.attention_forward(*inputs)
    # Eager calls start at the autograd kernel, or below it. Each step saves a trip through the
    # dispatcher.
    elif inputs.needs_grad:
        result = _Attention.apply(*inputs)
    else:
        with _AutoDispatchBelowAutograd():
            result = ops.attention_forward(*inputs)
    return result


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        with _AutoDispatchBelowAutograd():
            out, lse = ops.attention_forward(*inputs)
        ctx.save_for_backward(out, lse, *inputs[:TENSOR_INPUTS])
        ctx.options = inputs[TENSOR_INPUTS:]
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        if dout is None:
            dout = torch.zeros_like(out)
        arguments = (out, lse, dout, dlse, *tensors, *ctx.options)
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:
            gradients = ops.attention_backward(*arguments)
        else:
            with _AutoDispatchBelowAutograd():
                gradients = ops.attention_backward(*arguments)
        return by_input(gradients)


def by_input(gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    """The backward op's results, in the places of `Inputs`."""
    dq, dk, dv, *dsinks = gradients
    return (dq, dk, dv, None, None, None, dsinks[0] if dsinks else None, *_NO_GRADIENTS)


derivatives.register_kernel(ops.library, ops.attention_forward, NAME, _Attention.apply)
derivatives.refuse_double_backward(ops.library, ops.attention_backward, NAME)
