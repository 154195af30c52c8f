"""The underscored functions of FlashAttention 3, which context parallelism imports."""

from __future__ import annotations

from torch import Tensor

from fa_core.compat import chunks, latent, passes, varlen
from fa_core.compat.options import refuse, scales, translate
from fa_core.compat.varlen import Lengths
from fa_core.compat.vllm import get_scheduler_metadata

__all__ = ["_flash_attn_backward", "_flash_attn_forward", "get_scheduler_metadata"]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: object = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `(out, lse, empty, empty)`. To append or rotate, call `flash_attn_with_kvcache`."""
    refuse(k_new=k_new, v_new=v_new, cu_seqlens_k_new=cu_seqlens_k_new)
    refuse(kv_batch_idx=kv_batch_idx, leftpad_k=leftpad_k)
    refuse(rotary_cos=rotary_cos, rotary_sin=rotary_sin, seqlens_rotary=seqlens_rotary)
    window = (window_size_left, window_size_right)
    options = translate(softmax_scale, causal, window, softcap, sm_margin=sm_margin)
    options = latent.scaled_by_q_alone(latent.with_qv(options, qv, q, k, v), q)
    options |= scales((q, k, v), (q_descale, k_descale, v_descale))
    rows, keys = Lengths(cu_seqlens_q, seqused_q), Lengths(cu_seqlens_k, seqused_k)
    out, lse = varlen.attend(q, k, v, rows, keys, options, page_table, chunks.size(attention_chunk))
    if out_ is not None:
        if out_.shape != out.shape:
            raise ValueError(f"out_ must have shape {tuple(out.shape)}, got {tuple(out_.shape)}")
        out = out_.copy_(out)
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Write `dq`, `dk` and `dv`. `sequed` is the original's spelling."""
    refuse(sequed_q=sequed_q, sequed_k=sequed_k)
    window = (window_size_left, window_size_right)
    options = translate(
        softmax_scale, is_causal, window, softcap, deterministic, sm_margin=sm_margin
    )
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return passes.backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options)
