"""From a user's arguments to the inputs of the ops. `torch.compile` traces all of this."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core import arguments, in_place
from fa_core.arguments import DENSE_AXES, PACKED_AXES, Window
from fa_core.backend import OPEN_SIDE
from fa_core.kvcache.ops import CacheInputs
from fa_core.modifiers import arguments as modifier_arguments

_DENSE_CACHE_AXES = ("batch", "capacity", "kv_heads", "dim")
_PAGED_CACHE_AXES = ("pages", "page_size", "kv_heads", "dim")


def prepare(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    page_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    num_splits: int | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    key_range: Tensor | None,
    sinks: Tensor | None,
    scale: float | None,
    softcap: float | None,
    causal: bool,
    window: Window | None,
    deterministic: bool,
    backend: str | None,
) -> CacheInputs:
    arguments.check_tensor("q", q)
    (q,) = arguments.autocast(q)
    batch = _check_queries(q, cu_seqlens_q)
    _check_caches(q, k_cache, v_cache, paged=page_table is not None)
    _check_sequences(batch, k_cache, cache_seqlens, page_table)
    if k is not None or v is not None:
        k, v = _new_rows(q, k_cache, v_cache, k, v)
    arguments.check_operands(q, key_range, sinks, backend)
    if bias is not None or alibi_slopes is not None:
        pages = 1 if page_table is None else page_table.shape[1]
        modifier_arguments.check(q, batch, pages * k_cache.shape[1], bias, alibi_slopes)
    floats = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v}
    in_place.refuse_gradients(
        "attention_with_kvcache", "attention or attention_varlen", **floats, sinks=sinks, bias=bias
    )
    tensors = (q, k_cache, v_cache, cache_seqlens, k, v, page_table, cu_seqlens_q, key_range, sinks)
    options = arguments.plain_options(scale, softcap, causal, window, deterministic)
    return CacheInputs(*tensors, bias, alibi_slopes, *options, _splits(num_splits), backend)


def _check_queries(q: Tensor, cu_seqlens_q: Tensor | None) -> int:
    """Return the number of sequences."""
    if not q.is_floating_point():
        raise TypeError(f"q must have a floating-point dtype, got {q.dtype}")
    if cu_seqlens_q is None:
        arguments.check_rank("q", q.shape, DENSE_AXES)
        return q.shape[0]
    arguments.check_rank("q", q.shape, PACKED_AXES)
    arguments.check_boundaries(q.device, "cu_seqlens_q", cu_seqlens_q)
    return cu_seqlens_q.shape[0] - 1


def _check_caches(q: Tensor, k_cache: Tensor, v_cache: Tensor, paged: bool) -> None:
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        arguments.check_tensor_on(q.device, name, cache)
        if cache.dtype != q.dtype:
            raise TypeError(
                f"{name} must have q's dtype, {q.dtype}, got {cache.dtype}; "
                "a cache is never cast, even under autocast"
            )
        arguments.check_rank(name, cache.shape, _PAGED_CACHE_AXES if paged else _DENSE_CACHE_AXES)
    arguments.check_heads(q.shape, k_cache.shape, v_cache.shape, "k_cache", "v_cache")


def _check_sequences(
    batch: int, k_cache: Tensor, cache_seqlens: Tensor, page_table: Tensor | None
) -> None:
    arguments.check_indices(k_cache.device, "cache_seqlens", cache_seqlens)
    if cache_seqlens.ndim != 1 or cache_seqlens.shape[0] != batch:
        raise ValueError(
            f"cache_seqlens must have shape ({batch},), a length for each sequence, "
            f"got {tuple(cache_seqlens.shape)}"
        )
    if page_table is not None:
        arguments.check_indices(k_cache.device, "page_table", page_table)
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
    arguments.check_tensor_on(q.device, "k", k)
    arguments.check_tensor_on(q.device, "v", v)
    k, v = arguments.autocast(k, v)
    packed = q.ndim == len(PACKED_AXES)
    arguments.check_rank("k", k.shape, PACKED_AXES if packed else DENSE_AXES)
    rows = (q.shape[0],) if packed else (q.shape[0], k.shape[1])
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if new.dtype != q.dtype:
            raise TypeError(f"{name} must have q's dtype, {q.dtype}, got {new.dtype}")
        expected = (*rows, cache.shape[2], cache.shape[3])
        if tuple(new.shape) != expected:
            raise ValueError(
                f"{name} must have shape {expected} to fit q and {name}_cache, "
                f"got {tuple(new.shape)}"
            )
    return k, v


def _splits(num_splits: Any) -> int:
    if num_splits is None:
        return 0
    if not arguments.is_integer(num_splits):
        raise TypeError(f"num_splits must be an integer or None, got {type(num_splits).__name__}")
    splits: int = torch.sym_int(num_splits)
    if splits < 1:
        raise ValueError(f"num_splits must be at least 1, or None to leave it open, got {splits}")
    return splits if splits < OPEN_SIDE else OPEN_SIDE
