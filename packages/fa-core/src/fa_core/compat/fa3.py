"""The functions of FlashAttention 3 (`flash_attn_interface`), on this library."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core.api.merge import merge_attention
from fa_core.api.options import Window
from fa_core.compat import chunks, kvcache, latent, rotary, varlen
from fa_core.compat.kvcache import Cache, Rows
from fa_core.compat.options import scales, translate
from fa_core.compat.varlen import Lengths

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Return `out`, or with `return_attn_probs`, `(out, lse)`."""
    options = translate(
        softmax_scale, causal, window_size, softcap, deterministic, sm_margin=sm_margin
    )
    options = latent.with_qv(options, qv, q, k, v)
    options |= scales((q, k, v), (q_descale, k_descale, v_descale))
    out, lse = varlen.attend_dense(q, k, v, options, chunks.size(attention_chunk))
    return (out, lse) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `(batch, seq, 3, heads, dim)` or `(batch, seq, heads + 2 * kv_heads, dim)`."""
    q, k, v = _unpacked(qkv, num_heads_q)
    options = translate(
        softmax_scale, causal, window_size, softcap, deterministic, sm_margin=sm_margin
    )
    options |= scales((q, k, v), (q_descale, k_descale, v_descale))
    out, lse = varlen.attend_dense(q, k, v, options, chunks.size(attention_chunk))
    return (out, lse) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on packed sequences, of which `seqused_*` rows count."""
    options = translate(
        softmax_scale, causal, window_size, softcap, deterministic, sm_margin=sm_margin
    )
    options = latent.with_qv(options, qv, q, k, v)
    options |= scales((q, k, v), (q_descale, k_descale, v_descale))
    rows, keys = Lengths(cu_seqlens_q, seqused_q), Lengths(cu_seqlens_k, seqused_k)
    out, lse = varlen.attend(q, k, v, rows, keys, options, chunk=chunks.size(attention_chunk))
    return (out, lse) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: object = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append `k` and `v` in place and attend. Return `out`, or also `lse` and two empty tensors."""
    options = translate(
        softmax_scale, causal, window_size, softcap, num_splits=num_splits, sm_margin=sm_margin
    )
    options = latent.with_qv(options, qv, q, k_cache, v_cache)
    options |= scales((q, k_cache, v_cache), (q_descale, k_descale, v_descale))
    chunk = chunks.size(attention_chunk)
    rotation = rotary.from_arguments(
        rotary_cos, rotary_sin, rotary_interleaved, options, rotary_seqlens, is_chunked=chunk > 0
    )
    out, lse = kvcache.attend(
        Rows(q, cu_seqlens_q),
        Cache(k_cache, v_cache, cache_seqlens, page_table, cache_batch_idx, cache_leftpad),
        options,
        None if k is None else Rows(k, cu_seqlens_k_new),
        v,
        rotation,
        chunk,
    )
    # In the last two places FlashAttention 3 returns its scratch for split keys.
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merge parts stacked on axis 0. Each `lse`, the result too, is `(batch, seq, heads)`."""
    merged, lse = merge_attention(out_partial, lse_partial.mT)
    merged = merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged)
    return merged, lse.mT


def _unpacked(qkv: Tensor, heads: int | None) -> tuple[Tensor, Tensor, Tensor]:
    if qkv.ndim == 5:
        q, k, v = qkv.unbind(2)
        return q, k, v
    if heads is None or heads >= qkv.shape[2] or (qkv.shape[2] - heads) % 2:
        raise ValueError(
            f"num_heads_q must leave k and v equal shares of qkv's {qkv.shape[2]} heads, "
            f"got {heads}"
        )
    kv_heads = (qkv.shape[2] - heads) // 2
    q, k, v = qkv.split([heads, kv_heads, kv_heads], 2)
    return q, k, v
