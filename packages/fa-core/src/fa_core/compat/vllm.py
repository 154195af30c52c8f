"""The functions of vLLM's fork of FlashAttention. Nothing here waits for the device."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fa_core.api.attention import attention_varlen
from fa_core.compat import latent
from fa_core.compat.options import fa2_lse, refuse, scales, translate

__all__ = ["flash_attn_varlen_func", "get_scheduler_metadata"]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: list[int] | tuple[int, int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: object = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: Tensor | None = None,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: object = None,
    block_sparse_tensors: object = None,
    aux_tensors: object = None,
    aux_tensor_leading_dims: object = None,
    dynamic_causal: Tensor | None = None,
) -> Any:
    """Packed queries on packed keys (`cu_seqlens_k`) or on a cache (`seqused_k`).

    Returns `out`, or with `return_softmax_lse` also `lse`, which is `(heads, tokens)`.
    """
    refuse(
        dropout_p=dropout_p or None,
        return_attn_probs=return_attn_probs or None,
        output_scale=output_scale,
        cp_world_size=None if cp_world_size == 1 else cp_world_size,
        cp_rank=cp_rank or None,
        cp_tot_seqused_k=cp_tot_seqused_k,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        dynamic_causal=dynamic_causal,
    )
    if fa_version not in (2, 3, 4):
        raise ValueError(f"fa_version must be 2, 3 or 4, got {fa_version!r}")
    if isinstance(causal, Tensor):
        raise TypeError("causal must be one bool for the whole batch, got a tensor")
    # One split is how vLLM asks for results that do not depend on the rest of the batch.
    deterministic = deterministic or num_splits == 1
    left, right = (-1, -1) if window_size is None else window_size
    options = translate(softmax_scale, causal, (left, right), softcap, deterministic)
    options = latent.scaled_by_q_alone(latent.with_qv(options, q_v, q, k, v, "q_v"), q)
    options |= scales((q, k, v), (q_descale, k_descale, v_descale))
    options |= {"sinks": s_aux, "alibi_slopes": alibi_slopes, "out": out}
    if seqused_k is not None and cu_seqlens_k is None:
        options |= {"page_table": block_table, "num_splits": num_splits or None}
        options |= {"cache_seqlens": seqused_k, "cu_seqlens_q": cu_seqlens_q}
        result, lse = latent.attend_to_cache(q, k, v, options)
    elif cu_seqlens_k is not None and seqused_k is None and block_table is None:
        result, lse = latent.attend(
            attention_varlen, q, k, v, cu_seqlens_q, cu_seqlens_k, **options
        )
    else:
        raise ValueError(
            "give either cu_seqlens_k, for packed keys, or seqused_k, for a cache with or without "
            "a block_table"
        )
    if not return_softmax_lse:
        return result
    return result, fa2_lse(lse) if fa_version == 2 else lse


def get_scheduler_metadata(*arguments: object, **keywords: object) -> None:
    """None, whatever the batch: these kernels need no schedule from their caller."""
