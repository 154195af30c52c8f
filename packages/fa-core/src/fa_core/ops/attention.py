"""The ops of attention on one device, and the way from a checked call into them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fa_core.backend import Call, Plan, Rotary, derivatives, in_place, is_modified, sequences
from fa_core.backend.repeats import Signature
from fa_core.backend.watching import are_plain
from fa_core.ops import execution, fast_path
from fa_core.ops.fast_training import PreparedTraining
from fa_core.ops.library import DifferentiableOp, call_schema, define, fake_results, library

_ROTARY_SCHEMA = (
    "Tensor cos, Tensor sin, Tensor? first_positions, bool interleaved, bool counts_queries"
)
_ROTARY_ARGUMENTS = len(Rotary._fields)

Check = Callable[[Call, Tensor | None], Call]


def make_and_attend(
    make: Callable[..., Call], arguments: tuple[Any, ...], out: Tensor | None, check: Check
) -> tuple[Tensor, Tensor]:
    """`attend` after `make(*arguments)` and `check`, which a repeat skips. They include `out`."""
    call = None
    signature = fast_path.signature((make, check), arguments)
    if signature is None:  # if that is for a block mask or a list, its call may still be a repeat
        call = make(*arguments)
        signature = fast_path.call_signature(call, out, check)
        if signature is None:
            return attend(check(call, out), out)
    known = fast_path.recall(signature)
    if known is None:
        return _attend_first(signature, call or make(*arguments), out, check)
    results = known.run(tuple.__new__(Call, known.fields_of(signature[1] + known.options)), out)
    return results[0] if out is None else out, results[1]


def _attend_first(
    signature: Signature, call: Call, out: Tensor | None, check: Check
) -> tuple[Tensor, Tensor]:
    checked = check(call, out)
    is_uncast = checked is call or fast_path.has_same_tensors(checked, call)
    if call.dropout_p or not (is_uncast and are_plain(signature[1])):
        return attend(checked, out)
    if checked.needs_grad:
        prepare = partial(_training, checked)
    else:
        prepare = partial(fast_path.inference, checked, out)
    results = fast_path.learn(signature, checked, prepare).run(call, out)
    return results[0] if out is None else out, results[1]


def _training(first: Call, plan: Plan) -> fast_path.Runner:
    """For calls like the first, before the checks have marked the gradients that they need."""
    ready = None if first.dim_v or is_modified(first) else fast_path.as_for_plan(first)
    forward = None if ready is None else plan.prepare_training(ready)
    training = PreparedTraining(attention, plan, ready, forward) if ready and forward else None
    bias_needs_grad, may_check = first.bias_needs_grad, fast_path.has_lengths(first)

    def run(call: Call, out: None) -> tuple[Tensor, Tensor]:
        if training is None or (may_check and sequences.checks_are_on()):
            return attention.run(call._replace(needs_grad=True, bias_needs_grad=bias_needs_grad))
        return training.run(call)

    return run


def attend(call: Call, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Run the op that fits a checked call, and return `(out, lse)`."""
    if call.dropout_p > 0:
        call = call._replace(dropout_seed=draw_seed(call.q.device))
    if not call.needs_grad and fast_path.is_unwatched(call, out):
        result, lse, _ = execution.forward(call, out)
        return result if out is None else out, lse
    if call.cache_seqlens is None:
        result, lse = attention.run(call)
    else:
        op = attend_to_cache if call.new_k is None else append_and_attend
        result, lse = in_place.run(op, *call)
    if out is None:
        return result, lse
    out.copy_(result)
    return out, lse


def attend_rotated(call: Call, rotary: Rotary) -> tuple[Tensor, Tensor]:
    """`attend` for a call that appends, with q and the new keys turned first."""
    if fast_path.is_unwatched(call, rotary.cos, rotary.sin, rotary.first_positions):
        return execution.forward_rotated(call, rotary)[:2]
    return in_place.run(rotate_and_attend, *rotary, *call)


def draw_seed(device: torch.device) -> Tensor:
    """An ordinary random op: checkpointing repeats it, and a CUDA graph draws it anew."""
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)


def _attend_to_cache(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    if call.new_k is not None:
        raise ValueError("attend_to_cache does not write, so new_k must be None, got a tensor")
    return execution.forward(call)[:2]


def _append_and_attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    return execution.forward(Call(*arguments))[:2]


def _rotate_and_attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    rotary, call = Rotary(*arguments[:_ROTARY_ARGUMENTS]), Call(*arguments[_ROTARY_ARGUMENTS:])
    return execution.forward_rotated(call, rotary)[:2]


def _fake_rotated(*arguments: Any) -> tuple[Tensor, Tensor]:
    return fake_results(*arguments[_ROTARY_ARGUMENTS:])


def _cache_op(name: str, inputs: str, kernel: Any, fake: Any = fake_results) -> Any:
    op = define(name, f"({inputs}) -> (Tensor, Tensor)", kernel, fake)
    derivatives.refuse_backward(library, op, "attention_with_kvcache")
    return op


attention = DifferentiableOp("attend", execution.forward, execution.backward)
# The first declares no write, so its caches may be expanded or overlap.
attend_to_cache = _cache_op("attend_to_cache", call_schema(), _attend_to_cache)
append_and_attend = _cache_op("append_and_attend", call_schema("k", "v"), _append_and_attend)
rotate_and_attend = _cache_op(
    "rotate_and_attend",
    f"{_ROTARY_SCHEMA}, {call_schema('k', 'v')}",
    _rotate_and_attend,
    _fake_rotated,
)
