"""The functions of FlashAttention 4 (`flash_attn.cute`), on this library."""

from __future__ import annotations

from torch import Tensor

from fa_core.api.attention import attention
from fa_core.api.options import Window
from fa_core.compat import varlen
from fa_core.compat.options import refuse, translate
from fa_core.compat.varlen import Lengths

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: object = None,
    score_mod_bwd: object = None,
    mask_mod: object = None,
    aux_tensors: object = None,
    aux_scalars: object = None,
    block_sparse_tensors: object = None,
    block_sparse_tensors_bwd: object = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: object = None,
    scales: object = None,
) -> tuple[Tensor, Tensor | None]:
    """Return `(out, lse)`. `lse` is None unless it is asked for or gradients are needed."""
    refuse(qv=qv, gather_kv_indices=gather_kv_indices, scales=scales)
    refuse(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod)
    refuse(block_sparse_tensors=block_sparse_tensors)
    refuse(block_sparse_tensors_bwd=block_sparse_tensors_bwd)
    options = translate(softmax_scale, causal, window_size, softcap, deterministic)
    out, lse = attention(q, k, v, sinks=learnable_sink, return_lse=True, **options)
    return out, lse if return_lse or out.requires_grad else None


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: object = None,
    score_mod_bwd: object = None,
    mask_mod: object = None,
    block_sparse_tensors: object = None,
    aux_tensors: object = None,
    aux_scalars: object = None,
    return_lse: bool = False,
    scheduler_metadata: object = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: object = None,
    scales: object = None,
) -> tuple[Tensor, Tensor | None]:
    """The same with packed or partly used sequences. With `page_table`, `k` and `v` are paged."""
    refuse(qv=qv, gather_kv_indices=gather_kv_indices, scales=scales)
    refuse(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod)
    refuse(block_sparse_tensors=block_sparse_tensors)
    options = translate(softmax_scale, causal, window_size, softcap, deterministic)
    rows, keys = Lengths(cu_seqlens_q, seqused_q), Lengths(cu_seqlens_k, seqused_k)
    out, lse = varlen.attend(q, k, v, rows, keys, {**options, "sinks": learnable_sink}, page_table)
    return out, lse if return_lse or out.requires_grad else None
