"""Sparing eager calls the host's time.

Where nothing in PyTorch watches ops, they go round its dispatcher. A call that repeats the layouts
and options of an earlier one is not checked or laid out again.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _get_deterministic_algorithms, _increment_version, _is_any_autocast_enabled

from fa_core import dispatch
from fa_core.backend import Call, Plan, PreparedForward, Problem, Results, sequences
from fa_core.backend.call import FIELDS, tensors_of
from fa_core.backend.repeats import Repeats, Signature, signature_of
from fa_core.backend.watching import are_plain, is_watching
from fa_core.ops import empty, execution, operands
from fa_core.ops.overlap import Extents

_options_of = itemgetter(*(field.position for field in FIELDS if not field.is_tensor))

# Takes a call and its `out`. Its results begin with the output and lse.
Runner = Callable[[Call, Any], Any]


class KnownCall(NamedTuple):
    """What is kept of a checked call. It holds no tensor."""

    plan_key: tuple[Problem, torch.device, str | None]
    plan: Plan
    run: Runner
    fields_of: Callable[[tuple[Any, ...]], Any]  # from the signature's tensors and then `options`
    options: tuple[Any, ...]


_known: Repeats[KnownCall] = Repeats()


def is_unwatched(call: Call, *more: Tensor | None) -> bool:
    """Whether the dispatcher would do no more than run the kernel of an op on these tensors."""
    return not is_watching() and are_plain(tensors_of(call) + more)


def signature(key: Hashable, arguments: tuple[Any, ...]) -> Signature | None:
    """All that the checks and a plan's preparation depend on, or None to take the long way."""
    if is_watching():
        return None
    autocast = _is_any_autocast_enabled() and _autocast_state()
    modes = (key, torch.is_grad_enabled(), _get_deterministic_algorithms(), autocast)
    return signature_of(modes, arguments)


def call_signature(call: Call, out: Tensor | None, check: Hashable) -> Signature | None:
    """Every field is in it, so no option can be lost."""
    if torch.compiler.is_compiling():
        return None
    return signature((check, _options_of(call)), (*tensors_of(call), out))


def _autocast_state() -> Hashable:
    return tuple(
        torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cuda", "cpu")
    )


def recall(signature: Signature) -> KnownCall | None:
    known = _known.recall(signature)
    return known if known and dispatch.cached_plan(*known.plan_key) is known.plan else None


def learn(signature: Signature, call: Call, prepare: Callable[[Plan], Runner]) -> KnownCall:
    """Of a checked call, all of whose tensors are in the signature."""
    plan_key = (execution.problem_of(call), call.q.device, call.backend)
    plan = dispatch.cached_plan(*plan_key)
    with torch.no_grad():
        run = prepare(plan)
    options = (None, *_options_of(call))
    places = {id(x): place for place, x in enumerate((*signature[1], *options))}
    known = KnownCall(plan_key, plan, run, itemgetter(*map(places.get, map(id, call))), options)
    _known.remember(signature, known)
    return known


def has_same_tensors(call: Call, other: Call) -> bool:
    return all(map(is_, tensors_of(call), tensors_of(other)))


def as_for_plan(given: Call) -> Call | None:
    """The call as a plan gets it, unless it is empty or that takes other tensors."""
    if empty.is_empty(given):
        return None
    call = operands.for_plan(given)
    return call if has_same_tensors(call, given) else None


def has_lengths(call: Call) -> bool:
    """Whether `FA_CHECK_INPUTS` would check any values."""
    return call.cache_seqlens is not None or call.cu_seqlens_q is not None


def inference(first: Call, first_out: Tensor | None, plan: Plan) -> Runner:
    """For calls like the first, which needs no gradients."""
    first = operands.with_values(first)
    execution.check_caches_are_writable(first)
    forward, may_check = _prepare(plan, first, first_out), has_lengths(first)
    extents = None if first_out is None else Extents.of(first, first_out)

    def run(call: Call, out: Any) -> Results:
        if call.dim_v:
            call = operands.with_values(call)
        if forward is None or (may_check and sequences.checks_are_on()):
            return execution.forward_with(plan, call, out)
        if extents is not None:
            if extents.overlap(call, out):
                return execution.forward_with(plan, call, out)
            _increment_version((out,))
        if call.new_k is not None:
            _increment_version((call.k, call.v))
        return forward(call, out)

    return run


def _prepare(plan: Plan, given: Call, out: Tensor | None) -> PreparedForward | None:
    if (call := as_for_plan(given)) is None:
        return None
    return plan.prepare(call, out) or (_bind(plan, call) if out is None else None)


def _bind(plan: Plan, call: Call) -> PreparedForward | None:
    """What a plan of version 1 offers in place of `prepare`."""
    if any(x is not None for x in tensors_of(call)[3:]) or (bound := plan.bind(call)) is None:
        return None
    return lambda call, out: Results(*bound(call.q, call.k, call.v))
