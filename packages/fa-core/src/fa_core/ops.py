"""The `torch.library` ops: their schemas, their kernels and their fake kernels."""

from __future__ import annotations

from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from fa_core import dispatch, empty, sequences
from fa_core.backend import OPEN_SIDE, Call, Gradients, Plan
from fa_core.precision import lse_dtype


class Inputs(NamedTuple):
    """The arguments of the forward op, checked by `arguments.prepare`. Tensors come first."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    key_range: Tensor | None
    sinks: Tensor | None
    scale: float | None  # the default is left to the kernel, where the head dim is never symbolic
    softcap: float
    window_left: int
    window_right: int
    deterministic: bool
    needs_grad: bool
    backend: str | None


TENSOR_INPUTS = Inputs._fields.index("scale")

INPUTS_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? key_range, "
    "Tensor? sinks, float? scale, float softcap, SymInt window_left, SymInt window_right, "
    "bool deterministic, bool needs_grad, str? backend"
)

library = torch.library.Library("fa_core", "DEF")
library.define(
    f"attention_forward({INPUTS_SCHEMA}) -> (Tensor, Tensor)", tags=[torch.Tag.pt2_compliant_tag]
)
# Returns dq, dk and dv, and dsinks if there are sinks.
library.define(
    f"attention_backward(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {INPUTS_SCHEMA})"
    " -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
attention_forward = torch.ops.fa_core.attention_forward.default
attention_backward = torch.ops.fa_core.attention_backward.default


def problem_fields(inputs: Inputs) -> tuple[Any, ...]:
    """The fields of the call's `Problem`, in order. A tuple is far cheaper to build and hash."""
    return (
        inputs.q.dtype,
        inputs.q.shape[-1],
        inputs.v.shape[-1],
        inputs.cu_seqlens_q is not None,
        inputs.window_left < OPEN_SIDE or inputs.window_right < OPEN_SIDE,
        inputs.key_range is not None,
        inputs.softcap != 0,
        inputs.sinks is not None,
        inputs.deterministic,
        inputs.needs_grad,
    )


def _plan(inputs: Inputs) -> Plan:
    return dispatch.cached_plan(problem_fields(inputs), inputs.q.device, inputs.backend)


@overload
def as_int32(indices: Tensor) -> Tensor: ...


@overload
def as_int32(indices: None) -> None: ...


def as_int32(indices: Tensor | None) -> Tensor | None:
    if indices is None:
        return None
    if indices.dtype == torch.int32:
        return indices.contiguous()
    if indices.dtype == torch.int64:
        indices = indices.clamp(-(2**31), 2**31 - 1)  # a plain cast would wrap
    return indices.to(torch.int32, memory_format=torch.contiguous_format)


def backend_call(inputs: Inputs) -> Call:
    q, k, v, cu_seqlens_q, cu_seqlens_k, key_range, sinks, scale, softcap, left, right, *_ = inputs
    if cu_seqlens_q is not None:
        shared = cu_seqlens_k is cu_seqlens_q
        cu_seqlens_q = as_int32(cu_seqlens_q)
        cu_seqlens_k = cu_seqlens_q if shared else as_int32(cu_seqlens_k)
    if sinks is not None:
        sinks = sinks.to(lse_dtype(q.dtype)).contiguous()
    if scale is None:
        scale = q.shape[-1] ** -0.5
    key_range = as_int32(key_range)
    return Call(q, k, v, cu_seqlens_q, cu_seqlens_k, key_range, sinks, scale, softcap, left, right)


def checked_call(inputs: Inputs) -> Call:
    if inputs.cu_seqlens_q is not None and sequences.checks_requested(inputs.q):
        sequences.check("cu_seqlens_q", inputs.cu_seqlens_q, inputs.q.shape[0])
        sequences.check("cu_seqlens_k", inputs.cu_seqlens_k, inputs.k.shape[0])
    return backend_call(inputs)


def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs = Inputs._make(arguments)
    plan = _plan(inputs)  # for an empty call too, so that what is accepted never depends on sizes
    call = checked_call(inputs)
    return empty.forward(call) if empty.is_empty(call) else plan.forward(call)


def _backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any
) -> list[Tensor]:
    inputs = Inputs._make(arguments)
    if not inputs.needs_grad:  # a graph that was traced for inference is being trained
        inputs = inputs._replace(needs_grad=True)
    call = backend_call(inputs)
    if empty.is_empty(call):
        return listed(empty.backward(call, lse, dlse), inputs)
    return listed(_plan(inputs).backward(call, out, lse, dout, dlse), inputs)


def listed(gradients: Gradients, inputs: Inputs) -> list[Tensor]:
    dq, dk, dv, dsinks, _ = gradients
    if inputs.sinks is None or dsinks is None:
        return [dq, dk, dv]
    return [dq, dk, dv, dsinks.to(inputs.sinks.dtype)]


def fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *batch, rows, heads, _ = q.shape
    out = q.new_empty((*batch, rows, heads, v.shape[-1]))
    return out, q.new_empty((*batch, heads, rows), dtype=lse_dtype(q.dtype))


def fake_backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *arguments: Any
) -> list[Tensor]:
    inputs = Inputs._make(arguments)
    differentiable = (inputs.q, inputs.k, inputs.v, inputs.sinks)
    return [x.new_empty(x.shape) for x in differentiable if x is not None]


library.impl("attention_forward", forward, "CompositeExplicitAutograd")
library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(attention_forward, fake_forward, lib=library)
torch.library.register_fake(attention_backward, fake_backward, lib=library)
