"""The underscored functions of FlashAttention 2, which ring attention and diffusers import."""

from __future__ import annotations

from torch import Tensor

from fa_core.api.options import Window
from fa_core.compat import passes, varlen
from fa_core.compat.options import Options, fa2_lse, plain, refuse, translate
from fa_core.compat.varlen import Lengths

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `(out, lse, empty, rng_state)`."""
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    _refuse_dropout_with(options, return_softmax=return_softmax or None)
    return _results(*passes.forward(q, k, v, options))


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`_flash_attn_forward` on packed sequences."""
    refuse(leftpad_k=leftpad_k)
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    _refuse_dropout_with(
        options, return_softmax=return_softmax or None, block_table=block_table, seqused_k=seqused_k
    )
    if block_table is None and seqused_k is None:
        options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
        return _results(*passes.forward(q, k, v, options))
    rows, keys = Lengths(cu_seqlens_q), Lengths(cu_seqlens_k, seqused_k)
    out, lse = varlen.attend(q, k, v, rows, keys, options, block_table)
    return _results(out, lse, passes.no_rng_state(q))


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Write `dq`, `dk` and `dv`."""
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    options["deterministic"] = bool(deterministic)
    return passes.backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` on packed sequences."""
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    options["deterministic"] = bool(deterministic)
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return passes.backward(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options, rng_state)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
) -> Options:
    options = translate(softmax_scale, causal, window, softcap) | {"alibi_slopes": alibi_slopes}
    dropout_p = plain("dropout_p", dropout_p)
    return {**options, "dropout_p": dropout_p} if dropout_p else options


def _refuse_dropout_with(options: Options, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and "dropout_p" in options:
            raise NotImplementedError(f"{name} is not supported with dropout_p")


def _results(out: Tensor, lse: Tensor, rng_state: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return out, fa2_lse(lse), out.new_empty(0), rng_state
