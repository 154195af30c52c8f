"""Sparing eager calls the host's time.

Where nothing in PyTorch watches ops, they go round its dispatcher. A plain call without gradients
that repeats the sizes, strides and options of an earlier one is not checked or laid out again.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import repeat
from operator import is_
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

from fa_core import dispatch
from fa_core.backend import BoundForward, Call, Plan, Problem
from fa_core.backend.call import tensors_of
from fa_core.ops import empty, execution, operands

_MOST_KNOWN = 1024  # decoding brings a new length with every token


class _Known(NamedTuple):
    plan_key: tuple[Problem, torch.device, str | None]
    plan: Plan
    forward: BoundForward


_known: dict[tuple[Any, ...], _Known] = {}


def is_unwatched(call: Call, *more: Tensor | None) -> bool:
    """Whether the dispatcher would do no more than run the kernel of an op on these tensors."""
    if (
        torch.compiler.is_compiling()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
        or _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _get_tracing_state()
    ):
        return False
    for tensor in tensors_of(call) + more:
        if tensor is not None and (type(tensor) is not Tensor or tensor.is_neg()):
            return False
    return call.q.is_cuda or call.q.is_cpu


def is_open(call: Call) -> bool:
    """Whether `attend` may take this call, whose tensors are not checked yet."""
    q, k, v = call.q, call.k, call.v
    return (
        type(q) is type(k) is type(v) is Tensor
        and not torch.compiler.is_compiling()
        and not (
            torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
        )
        and not (_is_any_autocast_enabled() or call.dropout_p)
        and all(map(is_, tensors_of(call)[3:], repeat(None)))
        and is_unwatched(call)
    )


def attend(call: Call, check: Callable[[Call], Call]) -> tuple[Tensor, Tensor]:
    """Every option is in the key, so none can be lost."""
    q, k, v = call[:3]
    key = (
        (q.shape, q.stride(), q.dtype, q.device, q.data_ptr() & 15),
        (k.shape, k.stride(), k.dtype, k.device, k.data_ptr() & 15),
        (v.shape, v.stride(), v.dtype, v.device, v.data_ptr() & 15),
        call[3:],
    )
    known = _known.get(key)
    if known is None or dispatch.cached_plan(*known.plan_key) is not known.plan:
        known = _learn(check(call))
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[key] = known
    return known.forward(q, k, v)


def _learn(call: Call) -> _Known:
    """The result holds no tensor."""
    plan_key, options = (execution.problem_of(call), call.q.device, call.backend), call[3:]
    plan = dispatch.cached_plan(*plan_key)

    def unbound(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return execution.forward(Call(q, k, v, *options))[:2]

    bound = None if empty.is_empty(call) else plan.bind(operands.for_plan(call))
    return _Known(plan_key, plan, bound or unbound)
