"""The `torch.library` ops of attention with modifiers. Their arguments end with the plain ops'."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _AutoDispatchBelowAutograd

from fa_core import autograd, derivatives, dispatch, empty, ops
from fa_core.backend import Call, Plan
from fa_core.modifiers import dropout, operands
from fa_core.ops import INPUTS_SCHEMA, TENSOR_INPUTS, Inputs, library


class ModifierInputs(NamedTuple):
    bias: Tensor | None
    alibi_slopes: Tensor | None
    dropout_seed: Tensor | None
    dropout_p: float
    bias_needs_grad: bool


_COUNT, _TENSORS = len(ModifierInputs._fields), ModifierInputs._fields.index("dropout_p")
_SCHEMA = (
    "Tensor? bias, Tensor? alibi_slopes, Tensor? dropout_seed, float dropout_p, "
    f"bool bias_needs_grad, {INPUTS_SCHEMA}"
)

library.define(
    f"modified_forward({_SCHEMA}) -> (Tensor, Tensor)", tags=[torch.Tag.pt2_compliant_tag]
)
# Returns what `attention_backward` does, and then dbias if it is needed.
library.define(
    f"modified_backward(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {_SCHEMA}) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
modified_forward = torch.ops.fa_core.modified_forward.default
modified_backward = torch.ops.fa_core.modified_backward.default


def attend(modifiers: ModifierInputs, inputs: Inputs) -> tuple[Tensor, Tensor]:
    if modifiers.dropout_p > 0:
        modifiers = modifiers._replace(dropout_seed=dropout.draw_seed(inputs.q.device))
    return modified_forward(*modifiers, *inputs)


def problem_fields(modifiers: ModifierInputs, inputs: Inputs) -> tuple[Any, ...]:
    *plain, needs_grad = ops.problem_fields(inputs)
    return (
        *plain,
        needs_grad or modifiers.bias_needs_grad,
        *(False, False),  # no KV cache
        operands.bias_dtype(inputs.q, modifiers.bias),
        modifiers.alibi_slopes is not None,
        modifiers.bias_needs_grad,
        modifiers.dropout_p > 0,
    )


def _split(arguments: tuple[Any, ...]) -> tuple[ModifierInputs, Inputs]:
    return ModifierInputs._make(arguments[:_COUNT]), Inputs._make(arguments[_COUNT:])


def _plan(modifiers: ModifierInputs, inputs: Inputs) -> Plan:
    return dispatch.cached_plan(problem_fields(modifiers, inputs), inputs.q.device, inputs.backend)


def _modified(call: Call, given: ModifierInputs) -> Call:
    modifiers = operands.modifiers(call.q, call.cu_seqlens_q, given.bias, given.alibi_slopes)
    return call._replace(
        modifiers=modifiers._replace(
            bias_needs_grad=given.bias_needs_grad,
            dropout_seed=given.dropout_seed,
            dropout_p=given.dropout_p,
            statistics=call.q.new_empty(
                (*(call.q.shape[:-3] or [1]), call.q.shape[-2], call.q.shape[-3], 2),
                dtype=torch.promote_types(call.q.dtype, torch.float32),
            ),
        )
    )


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    modifiers, inputs = _split(arguments)
    plan, call = _plan(modifiers, inputs), ops.checked_call(inputs)
    return empty.forward(call) if empty.is_empty(call) else plan.forward(_modified(call, modifiers))


def _backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any
) -> list[Tensor]:
    modifiers, inputs = _split(arguments)
    call, bias = ops.backend_call(inputs), modifiers.bias
    if empty.is_empty(call):
        gradients = empty.backward(call, lse, dlse)
    else:
        plan = _plan(modifiers, inputs._replace(needs_grad=True))
        call = _modified(call, modifiers)
        plan.forward(call)  # for its statistics, which this schema has no place for
        gradients = plan.backward(call, out, lse, dout, dlse)
    results = ops.listed(gradients, inputs)
    if bias is None or not modifiers.bias_needs_grad:
        return results
    if gradients.dbias is None:
        return [*results, bias.new_zeros(bias.shape)]
    return [*results, gradients.dbias.to(bias.dtype).view(bias.shape)]


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return ops.fake_forward(*arguments[_COUNT:])


def _fake_backward(*arguments: Any) -> list[Tensor]:
    modifiers, inputs = _split(arguments[4:])
    bias = modifiers.bias if modifiers.bias_needs_grad else None
    return ops.fake_backward(*arguments[:4], *inputs) + (
        [] if bias is None else [bias.new_empty(bias.shape)]
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        modifiers, inputs = _split(arguments)
        with _AutoDispatchBelowAutograd():
            out, lse = modified_forward(*arguments)
        if modifiers.dropout_seed is not None:
            seed = dropout.seed_behind(lse, modifiers.dropout_seed)
            modifiers = modifiers._replace(dropout_seed=seed)
        ctx.save_for_backward(out, lse, *modifiers[:_TENSORS], *inputs[:TENSOR_INPUTS])
        ctx.dropout_p, ctx.options = modifiers.dropout_p, inputs[TENSOR_INPUTS:]
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, bias, slopes, seed, *tensors = ctx.saved_tensors
        modifiers = ModifierInputs(bias, slopes, seed, ctx.dropout_p, ctx.needs_input_grad[0])
        dout = torch.zeros_like(out) if dout is None else dout
        gradients = modified_backward(out, lse, dout, dlse, *modifiers, *tensors, *ctx.options)
        dbias = gradients.pop() if modifiers.bias_needs_grad else None
        return (dbias, *[None] * (_COUNT - 1), *autograd.by_input(gradients))


library.impl("modified_forward", _forward, "CompositeExplicitAutograd")
library.impl("modified_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(modified_forward, _fake_forward, lib=library)
torch.library.register_fake(modified_backward, _fake_backward, lib=library)
derivatives.register_kernel(library, modified_forward, autograd.NAME, _Attention.apply)
derivatives.refuse_double_backward(library, modified_backward, autograd.NAME)
