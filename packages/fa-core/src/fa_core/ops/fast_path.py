"""Sparing eager calls the host's time.

Where nothing in PyTorch watches ops, they go round its dispatcher. A call without gradients that
repeats the layouts and options of an earlier one is not checked or laid out again.
"""

from __future__ import annotations

from collections.abc import Hashable
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _increment_version, _is_any_autocast_enabled

from fa_core import dispatch
from fa_core.backend import Call, Plan, PreparedForward, Problem, Results, sequences
from fa_core.backend.call import FIELDS, tensors_of
from fa_core.backend.watching import PLAIN_TENSORS, are_plain, is_watching
from fa_core.ops import empty, execution, operands
from fa_core.ops.overlap import Extents

_MOST_KNOWN = 1024  # serving brings a new length or token count with every step
_options_of = itemgetter(*(field.position for field in FIELDS if not field.is_tensor))

Key = tuple[Any, ...]


class KnownCall(NamedTuple):
    """What is kept of a checked call. It holds no tensor."""

    plan_key: tuple[Problem, torch.device, str | None]
    plan: Plan
    forward: PreparedForward | None
    has_lengths: bool  # whose values `FA_CHECK_INPUTS` checks
    extents: Extents | None  # if it has `out`

    def run(self, call: Call, out: Tensor | None) -> Results:
        _, plan, forward, has_lengths, extents = self
        if call.dim_v:
            call = operands.with_values(call)
        if forward is None or (has_lengths and sequences.checks_requested(call.q)):
            return execution.forward_with(plan, call, out)
        if out is not None and extents is not None:
            if extents.overlap(call, out):
                return execution.forward_with(plan, call, out)
            _increment_version((out,))
        if call.new_k is not None:
            _increment_version((call.k, call.v))
        return forward(call, out)


_known: dict[Key, KnownCall] = {}


def is_unwatched(call: Call, *more: Tensor | None) -> bool:
    """Whether the dispatcher would do no more than run the kernel of an op on these tensors."""
    return not is_watching() and are_plain(tensors_of(call) + more)


def key_of(call: Call, out: Tensor | None, check: Hashable) -> Key | None:
    """All that the checks and a plan's preparation depend on, or None to take the long way.

    The tensors are not checked yet. Every field is in the key, so no option can be lost.
    """
    if is_watching() or call.dropout_p:
        return None
    key: list[Any] = [check, _options_of(call), _is_any_autocast_enabled() and _autocast_state()]
    has_gradients = torch.is_grad_enabled()
    for x in (*tensors_of(call), out):
        if x is None:
            key.append(None)
        elif type(x) not in PLAIN_TENSORS or (has_gradients and x.requires_grad) or x.is_neg():
            return None
        else:
            key += (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15)
    return tuple(key)


def _autocast_state() -> Key:
    return tuple(
        torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cuda", "cpu")
    )


def recall(key: Key) -> KnownCall | None:
    known = _known.get(key)
    return known if known and dispatch.cached_plan(*known.plan_key) is known.plan else None


def learn(key: Key, call: Call, out: Tensor | None) -> KnownCall:
    """Of a call that the checks have left as it was."""
    call = operands.with_values(call)
    plan_key = (execution.problem_of(call), call.q.device, call.backend)
    plan = dispatch.cached_plan(*plan_key)
    execution.check_caches_are_writable(call)
    has_lengths = call.cache_seqlens is not None or call.cu_seqlens_q is not None
    extents = None if out is None else Extents.of(call, out)
    known = KnownCall(plan_key, plan, _prepare(plan, call, out), has_lengths, extents)
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    _known[key] = known
    return known


def _prepare(plan: Plan, given: Call, out: Tensor | None) -> PreparedForward | None:
    if empty.is_empty(given):
        return None
    call = operands.for_plan(given)
    if not all(map(is_, tensors_of(call), tensors_of(given))):
        return None
    return plan.prepare(call, out) or (_bind(plan, call) if out is None else None)


def _bind(plan: Plan, call: Call) -> PreparedForward | None:
    """What a plan of version 1 offers in place of `prepare`."""
    if any(x is not None for x in tensors_of(call)[3:]) or (bound := plan.bind(call)) is None:
        return None
    return lambda call, out: Results(*bound(call.q, call.k, call.v))
