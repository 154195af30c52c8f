"""The delta rule's `torch.library` ops: their schemas, their kernels and their fake kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_linear import checks, selftest
from fa_linear.delta import kda_launch, launch, reference
from fa_linear.delta.call import DeltaCall, DeltaGradients
from fa_linear.delta.kda.reference import KdaReferenceChunk
from fa_linear.library import library

KERNEL_DTYPES = (torch.bfloat16, torch.float16)


class DeltaInputs(NamedTuple):
    """The checked arguments of the forward op, in the user's dtypes and layouts."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    cu_seqlens: Tensor | None
    initial_state: Tensor | None
    scale: float | None  # the default is left to the kernel, where the head dim is never symbolic
    normalize_qk: bool
    return_final_state: bool

    def differentiable(self) -> list[Tensor]:
        tensors = (self.q, self.k, self.v, self.g, self.beta, self.initial_state)
        return [x for x in tensors if x is not None]


TENSOR_INPUTS = DeltaInputs._fields.index("scale")

_INPUTS_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? cu_seqlens, "
    "Tensor? initial_state, float? scale, bool normalize_qk, bool return_final_state"
)

# Returns the output, the final state if it is asked for, and what the kernels save.
library.define(
    f"gated_delta_rule_forward({_INPUTS_SCHEMA}) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
)
# Returns the gradients of `DeltaInputs.differentiable()`.
library.define(
    "gated_delta_rule_backward(Tensor[] saved, Tensor dout, Tensor? dfinal_state, "
    f"{_INPUTS_SCHEMA}) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
forward = torch.ops.fa_linear.gated_delta_rule_forward.default
backward = torch.ops.fa_linear.gated_delta_rule_backward.default


def _dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x if x.dtype == dtype else x.to(dtype)).contiguous()


def _call(inputs: DeltaInputs, cu_seqlens: Tensor | None, scale: float) -> DeltaCall:
    q, k, v, g, beta, _, state, _, normalize_qk, return_final_state = inputs
    dtype = checks.state_dtype(q.dtype)
    g, beta = _dense(g, dtype), _dense(beta, dtype)
    state = None if state is None else _dense(state, dtype)
    return DeltaCall(q, k, v, g, beta, cu_seqlens, state, scale, normalize_qk, return_final_state)


def _scale(inputs: DeltaInputs) -> float:
    return inputs.q.shape[-1] ** -0.5 if inputs.scale is None else inputs.scale


def _is_empty(call: DeltaCall) -> bool:
    return call.v.numel() == 0 or call.sequences == 0


def _passed_through(call: DeltaCall, state: Tensor | None) -> Tensor:
    return call.g.new_zeros(call.state_shape) if state is None else state.clone()


def check_gpu_accepts(inputs: DeltaInputs) -> None:
    checks.check_kernels_accept("q", inputs.q, KERNEL_DTYPES)
    _check_head_dims(inputs)


def _check_head_dims(inputs: DeltaInputs) -> None:
    checks.check_kernel_head_dims(inputs.q, inputs.v)
    if inputs.g.ndim == 4:
        kda_launch.check_head_dim(inputs.q.shape[3])


def _runs_reference(call: DeltaCall) -> bool:
    return call.q.is_cpu or (call.is_kda and not selftest.KDA.works(call.q.device))


def _reference_chunk(call: DeltaCall) -> type[reference.ReferenceChunk]:
    return KdaReferenceChunk if call.is_kda else reference.ScalarDecayChunk


def run_forward(*arguments: Any) -> list[Tensor]:
    inputs = DeltaInputs._make(arguments)
    # For an empty call too, so that what is accepted never depends on the number of tokens.
    if not inputs.q.is_cpu:
        check_gpu_accepts(inputs)
    cu_seqlens = checks.kernel_cu_seqlens(inputs.cu_seqlens, inputs.q.shape[1])
    call = _call(inputs, cu_seqlens, _scale(inputs))

    saved: list[Tensor] = []
    if _is_empty(call):
        out = call.v.new_zeros(call.v.shape)
        final_state = _passed_through(call, call.initial_state) if call.return_final_state else None
    elif _runs_reference(call):
        out, final_state = reference.forward(_reference_chunk(call), call)
    elif call.is_kda:
        out, final_state = kda_launch.forward(call)
    else:
        out, final_state, saved = launch.forward(call)
    return [out, *saved] if final_state is None else [out, final_state, *saved]


def prepare_forward(inputs: DeltaInputs) -> Callable[..., tuple[Tensor, Tensor | None]] | None:
    """A faster `run_forward` for tensors like these, with any options. It saves nothing."""
    if inputs.q.is_cpu or inputs.g.ndim == 4:
        return None
    check_gpu_accepts(inputs)
    rows, default_scale = inputs.q.shape[1], _scale(inputs)
    first = _call(inputs, inputs.cu_seqlens, default_scale)
    if _is_empty(first) or (forward := launch.prepare_forward(first)) is None:
        return None

    def run(*arguments: Any) -> tuple[Tensor, Tensor | None]:
        q, k, v, g, beta, cu_seqlens, state, scale, *flags = arguments
        if cu_seqlens is not None:
            cu_seqlens = checks.kernel_cu_seqlens(cu_seqlens, rows)
        g, beta = _dense(g, torch.float32), _dense(beta, torch.float32)
        state = None if state is None else _dense(state, torch.float32)
        scale = default_scale if scale is None else scale
        return forward(DeltaCall(q, k, v, g, beta, cu_seqlens, state, scale, *flags))

    return run


def _empty_backward(call: DeltaCall, dfinal_state: Tensor | None) -> DeltaGradients:
    dq, dk, dv, dg, dbeta = (x.new_zeros(x.shape) for x in call[:5])
    dinitial_state = None if call.initial_state is None else _passed_through(call, dfinal_state)
    return dq, dk, dv, dg, dbeta, dinitial_state


def run_backward(
    saved: list[Tensor], dout: Tensor, dfinal_state: Tensor | None, *arguments: Any
) -> list[Tensor]:
    inputs = DeltaInputs._make(arguments)
    call = _call(inputs, checks.as_int32(inputs.cu_seqlens), _scale(inputs))
    if dfinal_state is not None:
        dfinal_state = dfinal_state.contiguous()
    if _is_empty(call):
        gradients = _empty_backward(call, dfinal_state)
    elif _runs_reference(call):
        gradients = reference.backward(_reference_chunk(call), call, dout, dfinal_state)
    elif call.is_kda:
        gradients = kda_launch.backward(call, dout, dfinal_state)
    else:
        gradients = launch.backward(call, saved, dout, dfinal_state)
    present = (gradient for gradient in gradients if gradient is not None)
    pairs = zip(present, inputs.differentiable(), strict=True)
    return [dx if dx.dtype == x.dtype else dx.to(x.dtype) for dx, x in pairs]


def _fake_forward(*arguments: Any) -> list[Tensor]:
    inputs = DeltaInputs._make(arguments)
    call = _call(inputs, checks.as_int32(inputs.cu_seqlens), scale=1.0)
    results = [call.v.new_empty(call.v.shape)]
    if call.return_final_state:
        results.append(call.g.new_empty(call.state_shape))
    if call.q.is_cuda and not _is_empty(call):
        _check_head_dims(inputs)
        if not call.is_kda:  # it saves nothing, so a graph holds whether or not its kernels run
            results += launch.empty_saved(call)
    return results


def _fake_backward(
    saved: list[Tensor], dout: Tensor, dfinal_state: Tensor | None, *arguments: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in DeltaInputs._make(arguments).differentiable()]


library.impl("gated_delta_rule_forward", run_forward, "CompositeExplicitAutograd")
library.impl("gated_delta_rule_backward", run_backward, "CompositeExplicitAutograd")
torch.library.register_fake(forward, _fake_forward, lib=library)
torch.library.register_fake(backward, _fake_backward, lib=library)
