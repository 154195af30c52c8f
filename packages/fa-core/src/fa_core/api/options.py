"""From a user's keywords to a `Call`. `torch.compile` traces this, so numbers may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from fa_core.api.block_mask import BlockMask
from fa_core.backend import FP8, OPEN_SIDE, Call
from fa_core.backend.checks import check_flag, finite_float, is_integer

Window = Sequence[int | None]
Scale = float | Tensor | None


class SharedKeywords(TypedDict, total=False):
    """For the overloads, which tell a type checker what `return_lse` does."""

    causal: bool
    window: Window | None
    key_range: Tensor | None
    key_indices: Tensor | None
    dim_v: int | None
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    bias: Tensor | None
    alibi_slopes: Tensor | None
    q_scale: Scale
    k_scale: Scale
    v_scale: Scale
    out: Tensor | None
    deterministic: bool
    sm_margin: int
    backend: str | None


class DenseKeywords(SharedKeywords, total=False):
    dropout_p: float
    mask: BlockMask | None


class PackedKeywords(SharedKeywords, total=False):
    dropout_p: float
    max_seqlen_q: int | Tensor | None
    max_seqlen_k: int | Tensor | None


class CacheKeywords(SharedKeywords, total=False):
    k: Tensor | None
    v: Tensor | None
    page_table: Tensor | None
    cu_seqlens_q: Tensor | None
    num_splits: int | None


def make_call(
    q: Tensor,
    k: Tensor,
    v: Any,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    out: Tensor | None = None,
    deterministic: bool = False,
    backend: str | None = None,
    dim_v: int | None = None,
    key_indices: Tensor | None = None,
    sm_margin: int = 0,
    dropout_p: float = 0,
    mask: BlockMask | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cache_seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
    num_splits: int | None = None,
) -> Call:
    """Check all but the tensors.

    The options arrive by position, and `Call` is built so: by name, they would cost an eager call
    some microseconds more.
    """
    check_flag("causal", causal)
    check_flag("deterministic", deterministic)
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend must be a string or None, got {type(backend).__name__}")
    left, right = (OPEN_SIDE, OPEN_SIDE) if window is None else _window_sides(window)
    # Literals: under `dynamic=True`, reading a global float makes Dynamo trace twice.
    q_tensor, q_factor = (None, 1.0) if q_scale is None else _tensor_and_factor("q", q, q_scale)
    k_tensor, k_factor = (None, 1.0) if k_scale is None else _tensor_and_factor("k", k, k_scale)
    v_tensor, v_factor = (None, 1.0) if v_scale is None else _tensor_and_factor("v", v, v_scale)
    out_dtype = None
    if isinstance(q, Tensor) and q.dtype == FP8:
        out_dtype = out.dtype if isinstance(out, Tensor) else torch.bfloat16
    cells, bits = (None, None) if mask is None else _mask_tensors(mask, q, k)
    return Call(
        q,
        k,
        v,
        None if scale is None else finite_float("scale", scale),
        left,
        0 if causal else right,
        False,  # needs_grad, which the checks find out
        True if deterministic else torch.are_deterministic_algorithms_enabled(),
        backend,
        cu_seqlens_q,
        cu_seqlens_k,
        cache_seqlens,
        page_table,
        new_k,
        new_v,
        0 if num_splits is None else _splits(num_splits),
        key_range,
        0.0 if softcap is None else _softcap(softcap),
        sinks,
        bias,
        alibi_slopes,
        False,  # bias_needs_grad, likewise
        _dropout_probability(dropout_p),
        None,  # dropout_seed, which is drawn last
        q_tensor,
        k_tensor,
        v_tensor,
        q_factor,
        k_factor,
        v_factor,
        out_dtype,
        cells,
        bits,
        0 if dim_v is None and v is not None else _latent_dim(dim_v, v, new_v, v_scale),
        key_indices,
        0 if type(sm_margin) is int and sm_margin == 0 else _margin(sm_margin),
    )


def _margin(sm_margin: Any) -> int:
    if not is_integer(sm_margin):
        raise TypeError(f"sm_margin must be an integer, got {type(sm_margin).__name__}")
    free: int = torch.sym_int(sm_margin)
    if free < 0:
        raise ValueError(f"sm_margin must not be negative, got {free}")
    return free if free < OPEN_SIDE else OPEN_SIDE


def _latent_dim(dim_v: Any, v: object, new_v: object, v_scale: object) -> int:
    if dim_v is None:
        raise TypeError("v must be a tensor, got NoneType: only with dim_v may it be None")
    if not is_integer(dim_v):
        raise TypeError(f"dim_v must be an integer or None, got {type(dim_v).__name__}")
    if v is not None or new_v is not None or v_scale is not None:
        raise ValueError(
            "with dim_v the values are the keys' first columns, so v, v_cache and v_scale must "
            "be None"
        )
    columns: int = torch.sym_int(dim_v)
    if columns < 1:
        raise ValueError(f"dim_v must be at least 1, got {columns}")
    return columns


def _mask_tensors(mask: object, q: object, k: object) -> tuple[Tensor, Tensor]:
    # The lengths are checked here, because a call has them only in cells.
    if not isinstance(mask, BlockMask):
        raise TypeError(
            f"mask must be a fa_core.BlockMask, got {type(mask).__module__}.{type(mask).__name__}: "
            "build one with fa_core.block_mask"
        )
    if isinstance(q, Tensor) and isinstance(k, Tensor) and q.ndim == k.ndim == 4:
        lengths = (q.shape[1], k.shape[1])
        if mask.shape[2:] != lengths:
            raise ValueError(f"mask must be for (seq_q, seq_k) = {lengths}, got {mask.shape[2:]}")
    return mask.cells, mask.bits


def _tensor_and_factor(name: str, scaled: object, scale: object) -> tuple[Tensor | None, float]:
    # Checked here, because a call with a factor of 1 looks like one without.
    if isinstance(scaled, Tensor) and scaled.dtype != FP8:
        raise TypeError(
            f"{name}_scale is only for a tensor in the FP8 format {FP8}, "
            f"but {name} has dtype {scaled.dtype}"
        )
    return (
        (scale, 1.0) if isinstance(scale, Tensor) else (None, finite_float(f"{name}_scale", scale))
    )


def _softcap(value: object) -> float:
    softcap = finite_float("softcap", value)
    if softcap <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    return softcap


def _window_sides(window: object) -> tuple[int, int]:
    if not isinstance(window, (tuple, list)):
        raise TypeError(f"window must be a pair (left, right) or None, got {type(window).__name__}")
    if len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), got {len(window)} values")
    return _window_side(window[0]), _window_side(window[1])


def _window_side(side: Any) -> int:
    if side is None:
        return OPEN_SIDE
    if not is_integer(side):
        raise TypeError(f"window must hold integers or None, got {type(side).__name__}")
    size: int = torch.sym_int(side)
    return size if 0 <= size < OPEN_SIDE else OPEN_SIDE


def _dropout_probability(dropout_p: Any) -> float:
    # The default is an int: under `dynamic=True`, reading a float makes Dynamo trace twice.
    if type(dropout_p) is int and dropout_p == 0:
        return 0.0
    probability = 0.0 if dropout_p is None else finite_float("dropout_p", dropout_p)
    if not 0 <= probability < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {probability}")
    return probability


def _splits(num_splits: Any) -> int:
    if not is_integer(num_splits):
        raise TypeError(f"num_splits must be an integer or None, got {type(num_splits).__name__}")
    splits: int = torch.sym_int(num_splits)
    if splits < 1:
        raise ValueError(f"num_splits must be at least 1, or None to leave it open, got {splits}")
    return splits if splits < OPEN_SIDE else OPEN_SIDE
