"""The checks of a call on a KV cache. `torch.compile` traces all of this."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core.api import checks, fp8_checks
from fa_core.api.checks import DENSE_AXES, PACKED_AXES
from fa_core.backend import FP8, Call, in_place
from fa_core.backend.call import head_dim_v
from fa_core.backend.checks import check_tensor

_DENSE_CACHE_AXES = ("batch", "capacity", "kv_heads", "dim")
_PAGED_CACHE_AXES = ("pages", "page_size", "kv_heads", "dim")


def checked(call: Call, out: Tensor | None = None) -> Call:
    check_tensor("q", call.q)
    (q,), k, v = checks.autocast(call.q), call.new_k, call.new_v
    batch = _check_queries(q, call.cu_seqlens_q)
    is_latent = call.v is None
    _check_caches(q, call.k, call.k if is_latent else call.v, paged=call.page_table is not None)
    _check_sequences(batch, call.k, call.cache_seqlens, call.page_table)
    if out is not None:
        checks.check_out(out, q, head_dim_v(call), needs_grad=False)
    if k is not None and is_latent:
        k, _ = _new_rows(q, call.k, call.k, k, k)
        _check_new_dtypes(q, call, k, k)
    elif k is not None or v is not None:
        k, v = _new_rows(q, call.k, call.v, k, v)
        _check_new_dtypes(q, call, k, v)
    checks.check_options(call)
    if torch.is_grad_enabled():
        floats = {"q": q, "k_cache": call.k, "v_cache": call.v, "k": k, "v": v}
        in_place.refuse_gradients(
            "attention_with_kvcache",
            "attention or attention_varlen",
            **floats,
            sinks=call.sinks,
            bias=call.bias,
        )
    if q is call.q and k is call.new_k and v is call.new_v:
        return call
    return call._replace(q=q, new_k=k, new_v=v)


def _check_queries(q: Tensor, cu_seqlens_q: Tensor | None) -> int:
    """Return the number of sequences."""
    if not q.is_floating_point():
        raise TypeError(f"q must have a floating-point dtype, got {q.dtype}")
    if cu_seqlens_q is None:
        checks.check_rank("q", q.shape, DENSE_AXES)
        return q.shape[0]
    checks.check_rank("q", q.shape, PACKED_AXES)
    checks.check_boundaries(q.device, "cu_seqlens_q", cu_seqlens_q)
    return cu_seqlens_q.shape[0] - 1


def _check_caches(q: Tensor, k_cache: Tensor, v_cache: Tensor, paged: bool) -> None:
    checks.check_tensor_on(q.device, "k_cache", k_cache)
    checks.check_tensor_on(q.device, "v_cache", v_cache)
    is_fp8 = fp8_checks.has_fp8_keys(q, k_cache, v_cache, "k_cache", "v_cache")
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if not is_fp8 and cache.dtype != q.dtype:
            raise TypeError(
                f"{name} must have q's dtype, {q.dtype}, got {cache.dtype}; "
                "a cache is never cast, even under autocast"
            )
        checks.check_rank(name, cache.shape, _PAGED_CACHE_AXES if paged else _DENSE_CACHE_AXES)
    checks.check_heads(q.shape, k_cache.shape, v_cache.shape, "k_cache", "v_cache")


def _check_sequences(
    batch: int, k_cache: Tensor, cache_seqlens: Any, page_table: Tensor | None
) -> None:
    checks.check_indices(k_cache.device, "cache_seqlens", cache_seqlens)
    if cache_seqlens.ndim != 1 or cache_seqlens.shape[0] != batch:
        raise ValueError(
            f"cache_seqlens must have shape ({batch},), a length for each sequence, "
            f"got {tuple(cache_seqlens.shape)}"
        )
    if page_table is not None:
        checks.check_indices(k_cache.device, "page_table", page_table)
        if page_table.ndim != 2 or page_table.shape[0] != batch:
            raise ValueError(
                f"page_table must have shape ({batch}, pages_per_sequence), "
                f"got {tuple(page_table.shape)}"
            )
    elif k_cache.shape[0] != batch:
        raise ValueError(
            f"k_cache must have an entry for each of the {batch} sequences unless page_table is "
            f"given, got {k_cache.shape[0]}"
        )


def _new_rows(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any) -> tuple[Tensor, Tensor]:
    if k is None or v is None:
        absent, given = ("k", "v") if k is None else ("v", "k")
        raise ValueError(f"{absent} must be given with {given}, got None")
    checks.check_tensor_on(q.device, "k", k)
    checks.check_tensor_on(q.device, "v", v)
    k, v = checks.autocast(k, v)
    packed = q.ndim == len(PACKED_AXES)
    checks.check_rank("k", k.shape, PACKED_AXES if packed else DENSE_AXES)
    rows = (q.shape[0],) if packed else (q.shape[0], k.shape[1])
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        expected = (*rows, cache.shape[2], cache.shape[3])
        if tuple(new.shape) != expected:
            raise ValueError(
                f"{name} must have shape {expected} to fit q and {name}_cache, "
                f"got {tuple(new.shape)}"
            )
    return k, v


def _check_new_dtypes(q: Tensor, call: Call, k: Tensor, v: Tensor) -> None:
    if call.k.dtype != FP8:
        for name, new in (("k", k), ("v", v)):
            if new.dtype != q.dtype:
                raise TypeError(f"{name} must have q's dtype, {q.dtype}, got {new.dtype}")
        return
    wide = q.dtype if call.out_dtype is None else call.out_dtype
    if k.dtype != v.dtype or k.dtype not in (wide, FP8):
        raise TypeError(
            f"k and v must both have the output's dtype, {wide}, or both the FP8 cache's, {FP8}, "
            f"got {k.dtype} and {v.dtype}"
        )
