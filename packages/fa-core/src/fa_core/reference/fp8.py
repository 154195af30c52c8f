"""Between FP8 tensors and their true values."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_core.backend import FP8, Call, sequences


def dequantised(call: Call, dtype: torch.dtype) -> Call:
    """The same call without a cache, with the true values in place of its FP8 tensors."""
    if call.k.dtype != FP8:
        return call

    def true(x: Tensor, scale: Tensor | None, factor: float, bounds: Tensor | None) -> Tensor:
        if x.dtype != FP8:
            return x
        if scale is None:
            return x.to(dtype) * factor
        by_kv_head = x.to(dtype).unflatten(-2, (call.k.shape[-2], -1))
        scale = _by_row(scale, x, bounds).to(dtype) * factor
        return (by_kv_head * scale[..., None, None]).flatten(-3, -2)

    return call._replace(
        q=true(call.q, call.q_scale, call.q_factor, call.cu_seqlens_q),
        k=true(call.k, call.k_scale, call.k_factor, call.cu_seqlens_k),
        v=true(call.v, call.v_scale, call.v_factor, call.cu_seqlens_k),
    )


def quantised(rows: Tensor, scale: Tensor | None, factor: float) -> Tensor:
    """One sequence's `(rows, kv_heads, dim)` as an FP8 cache stores them."""
    if rows.dtype == FP8:
        return rows
    # A tensor, because a GPU divides by a number with its reciprocal.
    divisor = (rows.new_ones((), dtype=torch.float32) if scale is None else scale) * factor
    limit = torch.finfo(FP8).max
    return (rows.float() / divisor[..., None]).clamp(-limit, limit).to(FP8)


def of_sequence(scale: Tensor | None, entry: int) -> Tensor | None:
    return scale[entry] if scale is not None and scale.ndim == 2 else scale


def bits(x: Tensor) -> Tensor:
    """PyTorch cannot index or fill FP8 on every device."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def _by_row(scale: Tensor, x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """It broadcasts to the shape of the rows of `x` + `(kv_heads,)`."""
    if scale.ndim < 2:
        return scale
    return scale[sequences.spread(torch.arange(len(scale), device=x.device), x, cu_seqlens)]
