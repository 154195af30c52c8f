"""What the ops do: find the call's plan, and hand the call to it."""

from __future__ import annotations

import operator
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from fa_core import dispatch
from fa_core.backend import (
    Call,
    Gradients,
    Plan,
    Problem,
    Results,
    in_place,
    is_modified,
    sequences,
)
from fa_core.backend.call import FIELDS
from fa_core.ops import cache_checks, empty, operands

_TENSORS = [field for field in FIELDS if field.option.feature and field.is_tensor]
_NUMBERS = [field for field in FIELDS if field.option.feature and not field.is_tensor]
_tensors_of, _numbers_of = (
    operator.itemgetter(*(field.position for field in fields)) for fields in (_TENSORS, _NUMBERS)
)
_DEFAULT_NUMBERS = [field.default for field in _NUMBERS]

_problems: dict[tuple[Any, ...], Problem] = {}


def problem_of(call: Call) -> Problem:
    """Every call comes through here, and a tuple is far cheaper to build than a `Problem`."""
    q = call.q
    given = (
        *map(operator.is_not, _tensors_of(call), repeat(None)),
        *map(operator.ne, _numbers_of(call), _DEFAULT_NUMBERS),
    )
    key = (q.dtype, q.shape[-1], call.v.shape[-1], given, operands.bias_dtype(call))
    if (problem := _problems.get(key)) is None:
        fields = zip(_TENSORS + _NUMBERS, given, strict=True)
        features = frozenset(field.option.feature for field, is_given in fields if is_given)
        problem = _problems[key] = Problem(*key[:3], features, key[4])
    return problem


def plan_of(call: Call) -> Plan:
    return dispatch.cached_plan(problem_of(call), call.q.device, call.backend)


def forward(call: Call) -> Results:
    plan = plan_of(call)  # for an empty call too, so that what is accepted never depends on sizes
    if call.cache_seqlens is not None:
        return _forward_on_cache(plan, call)
    if call.cu_seqlens_q is not None and sequences.checks_requested(call.q):
        sequences.check("cu_seqlens_q", call.cu_seqlens_q, call.q.shape[0])
        sequences.check("cu_seqlens_k", call.cu_seqlens_k, call.k.shape[0])
    call = operands.for_plan(call)
    return empty.forward(call) if empty.is_empty(call) else plan.forward(call)


def backward(call: Call, results: Results, dout: Tensor, dlse: Tensor | None) -> Gradients:
    if not call.needs_grad:  # a graph that was traced for inference is being trained
        call = call._replace(needs_grad=True)
    call = operands.for_plan(call)
    if empty.is_empty(call):
        return empty.backward(call, results.lse, dlse)
    plan = plan_of(call)
    if results.statistics is None and is_modified(call):
        results = results._replace(statistics=plan.forward(call).statistics)
    return plan.backward(call, results, dout, dlse)


def _forward_on_cache(plan: Plan, call: Call) -> Results:
    if call.new_k is not None:
        in_place.check_writable("k_cache", call.k)
        in_place.check_writable("v_cache", call.v)
        # A kernel writes through pointers, unseen by a graph that has saved the caches.
        torch.autograd.graph.increment_version((call.k, call.v))
    call = operands.for_plan(call)
    if sequences.checks_requested(call.q):
        cache_checks.check_values(call)
    if not empty.has_no_slot(call):
        if call.q.numel():
            return plan.forward(call)
        if call.new_k is not None:
            _append_only(call, call.new_k)
    return empty.forward(call)


def _append_only(call: Call, new_k: Tensor) -> None:
    # Only a plan appends without a host sync, and it needs queries. These see one key each.
    q = new_k[:, :1] if call.cu_seqlens_q is None else new_k
    kept = ("backend", "cu_seqlens_q", "cache_seqlens", "page_table", "new_k", "new_v")
    forward(Call(q, call.k, call.v, None, 0, 0, **{name: getattr(call, name) for name in kept}))
