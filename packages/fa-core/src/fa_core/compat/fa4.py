"""The functions of FlashAttention 4 (`flash_attn.cute`), on this library."""

from __future__ import annotations

from torch import Tensor

from fa_core.api import checks
from fa_core.api.options import Window
from fa_core.backend.checks import check_tensor
from fa_core.compat import latent, varlen
from fa_core.compat.options import Options, refuse, translate
from fa_core.compat.varlen import Lengths

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]

_LATENT_DIM = 512  # at which the original reads one tensor as both k and v as latent attention


def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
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
    refuse(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod, scales=scales)
    refuse(block_sparse_tensors=block_sparse_tensors)
    refuse(block_sparse_tensors_bwd=block_sparse_tensors_bwd)
    options = translate(softmax_scale, causal, window_size, softcap, deterministic)
    q, k, options = _operands(q, k, v, qv, gather_kv_indices, {**options, "sinks": learnable_sink})
    return _results(*varlen.attend_dense(q, k, v, options, chunk=0), options, return_lse)


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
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
    refuse(score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod, scales=scales)
    refuse(block_sparse_tensors=block_sparse_tensors)
    options = translate(softmax_scale, causal, window_size, softcap, deterministic)
    rows, keys = Lengths(cu_seqlens_q, seqused_q), Lengths(cu_seqlens_k, seqused_k)
    q, k, options = _operands(q, k, v, qv, gather_kv_indices, {**options, "sinks": learnable_sink})
    return _results(*varlen.attend(q, k, v, rows, keys, options, page_table), options, return_lse)


def _operands(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None,
    indices: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor, Options]:
    """q and k, which have no columns if the scores are `qv·v` alone, and the further options."""
    check_tensor("v", v)
    if k is v and v.ndim and v.shape[-1] == _LATENT_DIM:
        q, k, qv = None, None, q if qv is None else qv
    if q is None and k is None and qv is not None:
        check_tensor("qv", qv)
        q, k = qv[..., :0], v[..., :0]
    if q is None or k is None:
        raise TypeError("q and k must be tensors, or with qv both None")
    options = latent.with_qv(options, qv, q, k, v)
    if indices is not None:
        check_tensor("q", q)
        checks.check_indices(q.device, "gather_kv_indices", indices)
        if indices.shape[:-1] != q.shape[:-2]:
            raise ValueError(
                f"gather_kv_indices must have the query rows' shape, {tuple(q.shape[:-2])}, "
                f"followed by the count of keys, got {tuple(indices.shape)}"
            )
        options = {**options, "key_indices": indices.unsqueeze(-2)}
    return q, k, options


def _results(
    out: Tensor, lse: Tensor, options: Options, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    if not (return_lse or out.requires_grad):
        return out, None
    return out, lse.mT.contiguous() if "qv" in options else lse  # with qv the heads come last
