"""FlashAttention's `qv`: scores are `q·k + qv·v`, which is attention on k and v side by side.

`qv` travels among a call's options, until `attend` or `attend_to_cache` joins the tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fa_core.api import cache_checks, checks
from fa_core.api.attention import attention_with_kvcache
from fa_core.api.options import make_call
from fa_core.backend import FP8, Call, derivatives, in_place
from fa_core.backend.checks import check_tensor
from fa_core.backend.watching import is_unwatched
from fa_core.compat.options import Options
from fa_core.ops import execution
from fa_core.ops.library import call_schema, define, fake_results, library


def with_qv(
    options: Options, qv: Tensor | None, q: Tensor, k: Tensor, v: Tensor, name: str = "qv"
) -> Options:
    """This checks what joining would hide: once joined, only the sums of head dims must agree."""
    if qv is None:
        return options
    check_tensor("q", q)
    for label, x in ((name, qv), ("k", k), ("v", v)):
        checks.check_tensor_on(q.device, label, x)
        if FP8 in (q.dtype, x.dtype):
            raise NotImplementedError(f"{name} is not supported by fa_core beside FP8 tensors")
        if x.dtype != q.dtype and not (checks.would_autocast(q) or checks.would_autocast(x)):
            raise TypeError(f"{label} must have q's dtype, {q.dtype}, got {x.dtype}")
    for label, x, rows, columns in ((name, qv, q, v), ("k", k, v, q)):
        if tuple(x.shape) != (expected := (*rows.shape[:-1], *columns.shape[-1:])):
            raise ValueError(
                f"{label} must have shape {expected} to fit q and v, got {tuple(x.shape)}"
            )
    return {**options, "qv": qv}


def scaled_by_q_alone(options: Options, q: Tensor) -> Options:
    """For the originals whose default scale leaves the columns of `qv` out."""
    if "qv" in options and options["scale"] is None:
        return {**options, "scale": q.shape[-1] ** -0.5}
    return options


def attend(
    function: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *lengths: Tensor,
    qv: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`(out, lse)` from one of the api's functions."""
    values: Tensor | None = v
    if qv is not None:
        # A wider view of one tensor would take the other's gradient.
        trains = torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)
        q, k, values = _joined(q, qv, k, v, may_view=not trains and is_unwatched((q, k, v)))
        options["dim_v"] = v.shape[-1] if values is None else None
    results: tuple[Tensor, Tensor] = function(q, k, values, *lengths, return_lse=True, **options)
    return results


def attend_to_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, arguments: Options
) -> tuple[Tensor, Tensor]:
    """`arguments` are keywords of `attention_with_kvcache`. With `qv` they append nothing."""
    if "qv" not in arguments:
        return attention_with_kvcache(q, k_cache, v_cache, return_lse=True, **arguments)
    if not k_cache.shape[-1] or is_unwatched((q, k_cache, v_cache)):
        return attend(attention_with_kvcache, q, k_cache, v_cache, **arguments)
    # A tracer cannot tell whether two tensors share rows, so an op looks when it runs.
    rest = {name: value for name, value in arguments.items() if name != "qv"}
    (qv,), out = checks.autocast(arguments["qv"]), arguments.get("out")
    call = cache_checks.checked(make_call(q, k_cache, v_cache, **rest), out)
    in_place.refuse_gradients("attention_with_kvcache", "attention or attention_varlen", qv=qv)
    result, lse = in_place.run(_attend_with_qv, qv, *call)
    return result if out is None else out.copy_(result), lse


def _joined(
    q: Tensor, qv: Tensor, k: Tensor, v: Tensor, may_view: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Queries, keys, and the values unless they are the keys' first columns."""
    if not k.shape[-1]:
        return qv, v, None
    if may_view and (rows := _whole_rows(v, k)) is not None:
        return torch.cat([qv, q], -1), rows, None
    if may_view and (rows := _whole_rows(k, v)) is not None:
        return torch.cat([q, qv], -1), rows, v
    return torch.cat([qv, q], -1), torch.cat([v, k], -1), None


def _whole_rows(left: Tensor, right: Tensor) -> Tensor | None:
    """A view of both, if in memory each row of `right` continues that of `left`."""
    width = left.shape[-1]
    axes = zip(left.shape[:-1], left.stride(), right.stride(), strict=False)
    are_adjacent = (
        left.untyped_storage() is right.untyped_storage()
        and left.dtype == right.dtype
        and right.storage_offset() == left.storage_offset() + width
        and left.stride(-1) == right.stride(-1) == 1
        # `unsqueeze` gives each slice a stride of its own for a lone head.
        and all(size == 1 or first == second for size, first, second in axes)
    )
    shape = (*left.shape[:-1], width + right.shape[-1])
    return left.as_strided(shape, left.stride()) if are_adjacent else None


def _join_and_attend(qv: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    call = Call(*fields)
    q, k, v = _joined(call.q, qv, call.k, call.v, may_view=True)
    joined: Options = {"q": q, "k": k, "v": v, "dim_v": qv.shape[-1] if v is None else 0}
    return execution.forward(call._replace(**joined))[:2]


_attend_with_qv = define(
    "attend_with_qv",
    f"(Tensor qv, {call_schema()}) -> (Tensor, Tensor)",
    _join_and_attend,
    lambda qv, *fields: fake_results(*fields),
)
derivatives.refuse_backward(library, _attend_with_qv, "attention_with_kvcache")
