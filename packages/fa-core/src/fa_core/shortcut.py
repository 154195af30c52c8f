"""The way of plain eager calls without gradients, whose time is mostly the host's.

Where nothing in PyTorch watches ops, they go round its dispatcher. A call that repeats the sizes,
strides and options of an earlier one is not checked or laid out again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad, profiler

from fa_core import arguments, dispatch, empty, ops
from fa_core.arguments import Window
from fa_core.kernels.plan import BoundForward, KernelPlan

_MOST_KNOWN = 1024  # decoding brings a new length with every token


class _Known(NamedTuple):
    plan_key: tuple[Any, ...]
    plan: Any
    forward: BoundForward


_known: dict[tuple[Any, ...], _Known] = {}


def is_open(q: Tensor, k: Tensor, v: Tensor, backend: str | None) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(q) is type(k) is type(v) is Tensor
        and (q.is_cuda or q.is_cpu)
        and (backend is None or type(backend) is str)
        and not (
            (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad))
            or q.is_neg()
            or k.is_neg()
            or v.is_neg()
            or forward_ad._current_level >= 0
            or profiler._is_profiler_enabled
            or _is_any_autocast_enabled()
            or _is_torch_function_mode_enabled()
            or _len_torch_dispatch_stack()
            or _are_functorch_transforms_active()
            or _get_tracing_state()
        )
    )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    softcap: float | None,
    causal: bool,
    window: Window | None,
    deterministic: bool,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    key = (
        (q.shape, q.stride(), q.dtype, q.device, q.data_ptr() & 15),
        (k.shape, k.stride(), k.dtype, k.device, k.data_ptr() & 15),
        (v.shape, v.stride(), v.dtype, v.device, v.data_ptr() & 15),
        arguments.plain_options(scale, softcap, causal, window, deterministic),
        backend,
    )
    known = _known.get(key)
    if known is None or dispatch.cached_plan(*known.plan_key) is not known.plan:
        options = (scale, softcap, causal, window, deterministic, backend)
        known = _learn(arguments.prepare(q, k, v, None, None, None, *options))
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[key] = known
    return known.forward(q, k, v)


def _learn(inputs: ops.Inputs) -> _Known:
    """The result holds no tensor."""
    plan_key = (ops.problem_fields(inputs), inputs.q.device, inputs.backend)
    plan, call, rest = dispatch.cached_plan(*plan_key), ops.backend_call(inputs), inputs[3:]
    bound = plan.bound(call) if isinstance(plan, KernelPlan) and not empty.is_empty(call) else None
    return _Known(plan_key, plan, bound or (lambda q, k, v: ops.forward(q, k, v, *rest)))
