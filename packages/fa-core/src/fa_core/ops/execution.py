"""What the ops do: find the call's plan, and hand the call to it."""

from __future__ import annotations

import operator
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor

from fa_core import dispatch
from fa_core.backend import (
    FP8,
    Call,
    Gradients,
    Plan,
    Problem,
    Results,
    Rotary,
    in_place,
    is_modified,
    out_dtype,
    sequences,
)
from fa_core.backend.call import FIELDS, head_dim_v
from fa_core.ops import cache_checks, empty, operands
from fa_core.ops.overlap import Extents

_TENSORS = [field for field in FIELDS if field.option.feature and field.is_tensor]
_NUMBERS = [field for field in FIELDS if field.option.feature and not field.is_tensor]
_tensors_of, _numbers_of = (
    operator.itemgetter(*(field.position for field in fields)) for fields in (_TENSORS, _NUMBERS)
)
_DEFAULT_NUMBERS = [field.default for field in _NUMBERS]
# FP8 needs its feature even without a scale.
_FEATURES = [*(field.option.feature for field in _TENSORS + _NUMBERS), "fp8_q", "fp8_kv"]
_KEPT_TO_APPEND = (
    *("backend", "cu_seqlens_q", "cache_seqlens", "page_table", "new_k", "new_v"),
    *("k_scale", "v_scale", "k_factor", "v_factor", "dim_v"),
)

_problems: dict[tuple[Any, ...], Problem] = {}


def problem_of(call: Call) -> Problem:
    """Every call comes through here, and a tuple is far cheaper to build than a `Problem`."""
    q = call.q
    given = (
        *map(operator.is_not, _tensors_of(call), repeat(None)),
        *map(operator.ne, _numbers_of(call), _DEFAULT_NUMBERS),
        q.dtype == FP8,
        call.k.dtype == FP8,
    )
    key = (out_dtype(call), q.shape[-1], head_dim_v(call), given, operands.bias_dtype(call))
    if (problem := _problems.get(key)) is None:
        features = frozenset(compress(_FEATURES, given))
        problem = _problems[key] = Problem(*key[:3], features, key[4])
    return problem


def plan_of(call: Call) -> Plan:
    return dispatch.cached_plan(problem_of(call), call.q.device, call.backend)


def forward(call: Call, out: Tensor | None = None) -> Results:
    # An empty call needs a plan too, so that what is accepted never depends on sizes.
    return forward_with(plan_of(call), call, out)


def forward_with(plan: Plan, call: Call, out: Tensor | None) -> Results:
    call = _admitted(call)
    if empty.is_empty(call):
        results = _forward_empty(call)
    elif out is None or Extents.of(call, out).overlap(call, out):
        results = plan.forward(call)
    else:
        torch.autograd.graph.increment_version(out)
        return plan.forward_into(call, out)
    return results if out is None else results._replace(out=out.copy_(results.out))


def forward_rotated(call: Call, rotary: Rotary) -> Results:
    plan = plan_of(call)
    if sequences.checks_requested(call.q):
        cache_checks.check_positions(rotary, *rotary.positions(call, call.cu_seqlens_q))
    if _plan_can_rotate(call, rotary):
        return plan.forward_rotated(_admitted(call), rotary)
    return forward_with(plan, rotary.applied_to(call), None)


def backward(call: Call, results: Results, dout: Tensor, dlse: Tensor | None) -> Gradients:
    if call.k.dtype == FP8:  # the api refuses this, but an exported program has no checks
        raise RuntimeError("attention with FP8 tensors has no gradients: dequantise the tensors")
    if not call.needs_grad:  # a graph that was traced for inference is being trained
        call = call._replace(needs_grad=True)
    call = operands.for_plan(call)
    if empty.is_empty(call):
        return empty.backward(call, results.lse, dlse)
    plan = plan_of(call)
    if results.statistics is None and is_modified(call):
        results = results._replace(statistics=plan.forward(call).statistics)
    gradients = plan.backward(call, results, dout, dlse)
    if call.dim_v and gradients.dv.numel():
        gradients.dk[..., : call.dim_v] += gradients.dv
    return gradients


def check_caches_are_writable(call: Call) -> None:
    if call.new_k is not None:
        in_place.check_writable("k_cache", call.k)
        in_place.check_writable("v_cache", call.v)


def _admitted(call: Call) -> Call:
    """The call as a plan gets it, after the checks that need strides or values."""
    call = operands.with_values(call)
    check_caches_are_writable(call)
    if call.new_k is not None:
        # A kernel writes through pointers, unseen by a graph that has saved the caches.
        torch.autograd.graph.increment_version((call.k, call.v))
    if call.cu_seqlens_k is not None and sequences.checks_requested(call.q):
        sequences.check("cu_seqlens_q", call.cu_seqlens_q, call.q.shape[0])
        sequences.check("cu_seqlens_k", call.cu_seqlens_k, call.k.shape[0])
    call = operands.for_plan(call)
    if call.cache_seqlens is not None and sequences.checks_requested(call.q):
        cache_checks.check_values(call)
    return call


def _plan_can_rotate(call: Call, rotary: Rotary) -> bool:
    """Whether `Plan.forward_rotated` and `Rotary` keep their promises for this call."""
    new_k, cos = call.new_k, rotary.cos
    if new_k is None or not new_k.numel() or not cos.numel() or empty.is_empty(call):
        return False
    tables_fit = cos.dtype == rotary.sin.dtype and cos.dtype in (call.q.dtype, torch.float32)
    return tables_fit and FP8 not in (call.q.dtype, new_k.dtype)


def _forward_empty(call: Call) -> Results:
    if call.new_k is not None and not empty.has_no_key(call):
        _append_only(call, call.new_k)
    return empty.forward(call)


def _append_only(call: Call, new_k: Tensor) -> None:
    # Only a plan appends without a host sync, and it needs queries. These see one key each.
    q = new_k[:, :1] if call.cu_seqlens_q is None else new_k
    kept = {name: getattr(call, name) for name in _KEPT_TO_APPEND}
    forward(Call(q.to(out_dtype(call)), call.k, call.v, None, 0, 0, **kept))
