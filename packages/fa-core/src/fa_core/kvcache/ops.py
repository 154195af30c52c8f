"""The `torch.library` ops on a KV cache: one that appends to it, and one that only reads it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_core import derivatives, dispatch, empty, in_place, sequences
from fa_core.backend import OPEN_SIDE, CacheCall, CachePlan
from fa_core.kvcache import checks, slots
from fa_core.modifiers import operands
from fa_core.ops import as_int32, fake_forward, library
from fa_core.precision import lse_dtype


class CacheInputs(NamedTuple):
    """The arguments of both ops, checked by `arguments.prepare`."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    cache_seqlens: Tensor
    k: Tensor | None
    v: Tensor | None
    page_table: Tensor | None
    cu_seqlens_q: Tensor | None
    key_range: Tensor | None
    sinks: Tensor | None
    bias: Tensor | None
    alibi_slopes: Tensor | None
    scale: float | None
    softcap: float
    window_left: int
    window_right: int
    deterministic: bool
    num_splits: int
    backend: str | None


_REST_OF_SCHEMA = (
    "Tensor cache_seqlens, Tensor? k, Tensor? v, Tensor? page_table, Tensor? cu_seqlens_q, "
    "Tensor? key_range, Tensor? sinks, Tensor? bias, Tensor? alibi_slopes, float? scale, "
    "float softcap, SymInt window_left, SymInt window_right, "
    "bool deterministic, SymInt num_splits, str? backend) -> (Tensor, Tensor)"
)

library.define(
    f"cache_append_attend(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {_REST_OF_SCHEMA}",
    tags=[torch.Tag.pt2_compliant_tag],
)
# Without `k` and `v`. It declares no write, so its caches may be expanded or overlap.
library.define(
    f"cache_attend(Tensor q, Tensor k_cache, Tensor v_cache, {_REST_OF_SCHEMA}",
    tags=[torch.Tag.pt2_compliant_tag],
)
cache_append_attend = torch.ops.fa_core.cache_append_attend.default
cache_attend = torch.ops.fa_core.cache_attend.default


def attend(inputs: CacheInputs) -> tuple[Tensor, Tensor]:
    """Run the op that fits, and return `(out, lse)`."""
    return in_place.run(cache_attend if inputs.k is None else cache_append_attend, *inputs)


def problem_fields(inputs: CacheInputs) -> tuple[Any, ...]:
    """The fields of the call's `Problem`, in order."""
    return (
        inputs.q.dtype,
        inputs.q.shape[-1],
        inputs.v_cache.shape[-1],
        inputs.cu_seqlens_q is not None,
        inputs.window_left < OPEN_SIDE or inputs.window_right < OPEN_SIDE,
        inputs.key_range is not None,
        inputs.softcap != 0,
        inputs.sinks is not None,
        inputs.deterministic,
        False,
        True,
        inputs.page_table is not None,
        operands.bias_dtype(inputs.q, inputs.bias),
        inputs.alibi_slopes is not None,
    )


def _call(inputs: CacheInputs) -> CacheCall:
    q, sinks = inputs.q, inputs.sinks
    appends = inputs.k is not None and inputs.k.numel() > 0
    return CacheCall(
        q,
        inputs.k_cache,
        inputs.v_cache,
        as_int32(inputs.cache_seqlens),
        inputs.k if appends else None,
        inputs.v if appends else None,
        as_int32(inputs.page_table),
        as_int32(inputs.cu_seqlens_q),
        as_int32(inputs.key_range),
        None if sinks is None else sinks.to(lse_dtype(q.dtype)).contiguous(),
        q.shape[-1] ** -0.5 if inputs.scale is None else inputs.scale,
        inputs.softcap,
        inputs.window_left,
        inputs.window_right,
        inputs.num_splits,
    )


def _modified(call: CacheCall, inputs: CacheInputs) -> CacheCall:
    if inputs.bias is None and inputs.alibi_slopes is None:
        return call
    modifiers = operands.modifiers(call.q, call.cu_seqlens_q, inputs.bias, inputs.alibi_slopes)
    return call._replace(modifiers=modifiers)


def _run(inputs: CacheInputs) -> tuple[Tensor, Tensor]:
    # For an empty call too, so that what is accepted never depends on sizes.
    plan: CachePlan = dispatch.cached_plan(problem_fields(inputs), inputs.q.device, inputs.backend)
    call = _call(inputs)
    if sequences.checks_requested(call.q):
        checks.check_values(call)
    if call.k_cache.numel() and call.cache_seqlens.numel() and slots.capacity(call):
        if call.q.numel():
            return plan.attend(_modified(call, inputs))
        if call.k is not None:
            _append_only(inputs, call.k)
    return empty.forward(slots.plain_call(call, call.q, call.k_cache, call.v_cache))


def _append_only(inputs: CacheInputs, k: Tensor) -> None:
    # Only a plan appends without a host sync, and it needs queries. These see one key each.
    q = k[:, :1] if inputs.cu_seqlens_q is None else k
    plain = inputs._replace(key_range=None, sinks=None, bias=None, alibi_slopes=None)
    _run(plain._replace(q=q, window_left=0, window_right=0))


def _append_attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs = CacheInputs._make(arguments)
    in_place.check_writable("k_cache", inputs.k_cache)
    in_place.check_writable("v_cache", inputs.v_cache)
    # A kernel writes through pointers, unseen by a graph that has saved the caches.
    torch.autograd.graph.increment_version((inputs.k_cache, inputs.v_cache))
    return _run(inputs)


def _attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _run(CacheInputs._make(arguments)._replace(k=None, v=None))


library.impl("cache_append_attend", _append_attend, "CompositeExplicitAutograd")
library.impl("cache_attend", _attend, "CompositeExplicitAutograd")
torch.library.register_fake(cache_append_attend, fake_forward, lib=library)
torch.library.register_fake(cache_attend, fake_forward, lib=library)
derivatives.refuse_backward(library, cache_append_attend, "attention_with_kvcache")
derivatives.refuse_backward(library, cache_attend, "attention_with_kvcache")
