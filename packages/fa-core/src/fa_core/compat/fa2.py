"""The functions of FlashAttention 2 (`flash_attn`), on this library."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fa_core.api.attention import attention
from fa_core.api.options import Window
from fa_core.compat import kvcache, rotary, varlen
from fa_core.compat.kvcache import Cache, Rows
from fa_core.compat.options import Options, fa2_lse, plain, translate
from fa_core.compat.padding import pad_input, unpad_input
from fa_core.compat.varlen import Lengths

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "pad_input",
    "unpad_input",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Return `out`, or with `return_attn_probs` also `lse` and an empty tensor."""
    options = translate(softmax_scale, causal, window_size, softcap, deterministic)
    options |= _modifiers(dropout_p, alibi_slopes, return_attn_probs)
    return _results(*attention(q, k, v, return_lse=True, **options), return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `kv` as `(batch, seq, 2, kv_heads, dim)`."""
    k, v = kv.unbind(-3)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_func(q, k, v, *rest, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `qkv` as `(batch, seq, 3, heads, dim)`."""
    q, k, v = qkv.unbind(-3)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_func(q, k, v, *rest, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on packed sequences. With `block_table`, `k` and `v` are paged caches."""
    options = translate(softmax_scale, causal, window_size, softcap, deterministic)
    options |= _modifiers(dropout_p, alibi_slopes, return_attn_probs)
    if dropout_p and block_table is not None:
        raise NotImplementedError(
            "dropout_p is not supported with block_table, which is for inference"
        )
    rows, keys = Lengths(cu_seqlens_q), Lengths(cu_seqlens_k)
    return _results(*varlen.attend(q, k, v, rows, keys, options, block_table), return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `kv` as `(total, 2, kv_heads, dim)`."""
    k, v = kv.unbind(-3)
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(q, k, v, *(lengths + rest), return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `qkv` as `(total, 3, heads, dim)`."""
    q, k, v = qkv.unbind(-3)
    lengths = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(q, k, v, *(lengths + rest), return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append `k` and `v` in place and attend. Return `out`, or `(out, lse)`."""
    options = translate(softmax_scale, causal, window_size, softcap, num_splits=num_splits)
    if block_table is None and cache_batch_idx is None and k_cache.shape[0] > q.shape[0]:
        k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]
    out, lse = kvcache.attend(
        Rows(q),
        Cache(k_cache, v_cache, cache_seqlens, block_table, cache_batch_idx, cache_leftpad),
        {**options, "alibi_slopes": alibi_slopes},
        None if k is None else Rows(k),
        v,
        rotary.from_arguments(rotary_cos, rotary_sin, rotary_interleaved, options),
    )
    return (out, fa2_lse(lse)) if return_softmax_lse else out


def _modifiers(dropout_p: float, alibi_slopes: Tensor | None, return_attn_probs: bool) -> Options:
    dropout_p = plain("dropout_p", dropout_p)
    if dropout_p and return_attn_probs:
        raise NotImplementedError(
            "return_attn_probs is not supported with dropout_p: no dropout mask is stored"
        )
    return {"alibi_slopes": alibi_slopes, **({"dropout_p": dropout_p} if dropout_p else {})}


def _results(out: Tensor, lse: Tensor, return_attn_probs: bool) -> Any:
    # FlashAttention 2 fills in the probabilities only under dropout.
    return (out, fa2_lse(lse), out.new_empty(0)) if return_attn_probs else out
