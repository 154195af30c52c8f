"""The conv's `torch.library` ops: schemas, kernels, fake kernels and gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core.backend import derivatives, in_place, sequences
from fa_linear import checks, host, selftest
from fa_linear.conv import launch, reference
from fa_linear.conv.call import ConvCall, ConvGradients, ConvStepCall, ConvStepsCall
from fa_linear.library import library
from fa_linear.streaming import pool

_TAGS = [torch.Tag.pt2_compliant_tag]
_CALL = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? cu_seqlens, "
    "str? activation"
)

# The final state has no entries unless it is asked for.
library.define(f"conv_forward(bool return_final_state, {_CALL}) -> (Tensor, Tensor)", tags=_TAGS)
# Returns the gradients of x, weight, bias and initial_state, without those that are absent.
library.define(f"conv_backward(Tensor dout, Tensor? dfinal_state, {_CALL}) -> Tensor[]", tags=_TAGS)
library.define(
    "conv_step(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, Tensor? state_indices, "
    "str? activation) -> Tensor",
    tags=_TAGS,
)
library.define(
    "conv_steps(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, Tensor? state_indices, "
    "Tensor? cu_seqlens, Tensor? accepted, Tensor? positions, str? activation) -> Tensor",
    tags=_TAGS,
)
conv_forward = torch.ops.fa_linear.conv_forward.default
conv_backward = torch.ops.fa_linear.conv_backward.default
conv_step = torch.ops.fa_linear.conv_step.default
conv_steps = torch.ops.fa_linear.conv_steps.default


def _call(arguments: tuple[Any, ...]) -> ConvCall:
    call = ConvCall._make(arguments)
    if not call.x.is_cpu:
        launch.check_accepted(call.x, call.weight)
    return call._replace(cu_seqlens=checks.kernel_cu_seqlens(call.cu_seqlens, call.x.shape[1]))


def _forward(return_final_state: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    call = _call(arguments)
    if call.x.numel():
        out, final_state = (reference if call.x.is_cpu else launch).forward(
            call, return_final_state
        )
    else:
        out = call.x.new_empty(call.x.shape)
        final_state = _passed_through(call, call.initial_state) if return_final_state else None
    return out, call.x.new_empty(0, dtype=call.state_dtype) if final_state is None else final_state


def _backward(dout: Tensor, dfinal_state: Tensor | None, *arguments: Any) -> list[Tensor]:
    call = _call(arguments)
    if call.x.numel():
        gradients = (reference if call.x.is_cpu else launch).backward(call, dout, dfinal_state)
    else:
        gradients = ConvGradients(
            call.x.new_empty(call.x.shape),
            call.weight.new_zeros(call.weight.shape),
            None if call.bias is None else call.bias.new_zeros(call.bias.shape),
            None if call.initial_state is None else _passed_through(call, dfinal_state),
        )
    return [gradient for gradient in gradients if gradient is not None]


def _passed_through(call: ConvCall, state: Tensor | None) -> Tensor:
    if state is None:
        return call.x.new_zeros(call.state_shape, dtype=call.state_dtype)
    return host.dense_copy(state, call.state_dtype)


def run_step(*arguments: Any) -> Tensor:
    call = ConvStepCall._make(arguments)
    in_place.check_writable("state", call.state)
    pool.check_values(call.state, call.state_indices)
    if call.x.is_cpu:
        return reference.step(call)
    launch.check_accepted(call.x, call.weight)
    checks.check_kernels_accept("state", call.state, host.DTYPES)
    if not call.x.numel() or not call.state.shape[0]:
        return call.x.new_zeros(call.x.shape)
    torch.autograd.graph.increment_version(call.state)
    return launch.step(call)


def run_steps(*arguments: Any) -> Tensor:
    call = ConvStepsCall._make(arguments)
    in_place.check_writable("state", call.state)
    call = call._replace(cu_seqlens=checks.kernel_cu_seqlens(call.cu_seqlens, call.x.shape[1]))
    pool.check_values(call.state, call.state_indices)
    _check_drafts(call)
    if not call.x.is_cpu:
        launch.check_accepted(call.x, call.weight)
        checks.check_kernels_accept("state", call.state, host.DTYPES)
    if not (call.x.numel() and call.state.shape[0] and call.sequences):
        return call.x.new_zeros(call.x.shape)
    if call.x.is_cpu or not selftest.CONV_STEPS.works(call.x.device):
        return reference.steps(call)
    torch.autograd.graph.increment_version(call.state)
    return launch.steps(call)


def _check_drafts(call: ConvStepsCall) -> None:
    """Under `FA_CHECK_INPUTS=1`, wait for the device and raise if drafts do not fit their state."""
    if call.accepted is None or not sequences.checks_requested(call.accepted):
        return
    pooled = range(call.state.shape[0])
    slots = pooled if call.state_indices is None else call.state_indices.tolist()
    counts = [call.x.shape[1]] * call.sequences
    if call.cu_seqlens is not None:
        counts = call.cu_seqlens.diff().tolist()
    for number, accepted in enumerate(call.accepted.tolist()):
        if slots[number] not in pooled or not counts[number]:
            continue
        if not 1 <= accepted <= call.most_drafts:
            raise ValueError(
                f"accepted must be from 1 to {call.most_drafts} for a state of this length, but "
                f"accepted[{number}] is {accepted}"
            )
        if counts[number] > call.most_drafts:
            raise ValueError(
                f"state has room for {call.most_drafts} tokens a step with accepted, but sequence "
                f"{number} has {counts[number]}"
            )


def _fake_forward(return_final_state: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    call = ConvCall._make(arguments)
    state_shape = call.state_shape if return_final_state else (0,)
    return call.x.new_empty(call.x.shape), call.x.new_empty(state_shape, dtype=call.state_dtype)


def _fake_backward(dout: Tensor, dfinal_state: Tensor | None, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:4] if x is not None]


def _fake_step(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.return_final_state, *tensors, ctx.activation = inputs
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, dout: Tensor | None, dfinal_state: Tensor | None
) -> tuple[Tensor | None, ...]:
    call = ConvCall._make((*ctx.saved_tensors, ctx.activation))
    dout = torch.zeros_like(call.x) if dout is None else dout
    found = iter(conv_backward(dout, dfinal_state if ctx.return_final_state else None, *call))
    return None, *(None if x is None else next(found) for x in call[:4]), None, None


library.impl("conv_forward", _forward, "CompositeExplicitAutograd")
library.impl("conv_backward", _backward, "CompositeExplicitAutograd")
library.impl("conv_step", run_step, "CompositeExplicitAutograd")
library.impl("conv_steps", run_steps, "CompositeExplicitAutograd")
torch.library.register_fake(conv_forward, _fake_forward, lib=library)
torch.library.register_fake(conv_backward, _fake_backward, lib=library)
torch.library.register_fake(conv_step, _fake_step, lib=library)
torch.library.register_fake(conv_steps, _fake_step, lib=library)
derivatives.register_backward(library, conv_forward, "causal_conv1d", _differentiate, _save)
derivatives.refuse_double_backward(library, conv_backward, "causal_conv1d")
derivatives.refuse_backward(library, conv_step, "causal_conv1d_step")
derivatives.refuse_backward(library, conv_steps, "causal_conv1d_step")
