"""Autocast, and the checks of a call's tensors.

`torch.compile` traces all of this, so sizes may be symbolic. They are only compared.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa_core.api import fp8_checks
from fa_core.backend import FP8, Call, capacity
from fa_core.backend.call import head_dim_v, sequence_count
from fa_core.backend.checks import INDEX_DTYPES, check_tensor

DENSE_AXES = ("batch", "seq", "heads", "dim")
PACKED_AXES = ("total", "heads", "dim")
_FP8_OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def checked(call: Call, out: Tensor | None = None, *, packed: bool = False) -> Call:
    """A call without a cache, cast and with the gradients that it needs."""
    check_tensor("q", call.q)
    device = call.q.device
    check_tensor_on(device, "k", call.k)
    if call.v is None:
        (q, k), v = autocast(call.q, call.k), call.v
    else:
        check_tensor_on(device, "v", call.v)
        q, k, v = autocast(call.q, call.k, call.v)
    holds_values = k if v is None else v
    _check_dtypes(q, k, holds_values)
    _check_shapes(q.shape, k.shape, holds_values.shape, packed)
    if packed:
        _check_cu_seqlens(device, call.cu_seqlens_q, call.cu_seqlens_k)
    check_options(call)
    bias_needs_grad = _needs_grad(call.bias)
    needs_grad = bias_needs_grad or _needs_grad(q, k, v, call.sinks)
    if out is not None:
        check_out(out, q, head_dim_v(call), needs_grad)
    if not needs_grad and q is call.q and k is call.k and v is call.v:
        return call
    return call._replace(q=q, k=k, v=v, needs_grad=needs_grad, bias_needs_grad=bias_needs_grad)


def checked_packed(call: Call, out: Tensor | None = None) -> Call:
    return checked(call, out, packed=True)


def check_out(out: Tensor, q: Tensor, dim_v: int, needs_grad: bool) -> None:
    """`q` has been through autocast."""
    check_tensor_on(q.device, "out", out)
    if q.dtype == FP8:
        if out.dtype not in _FP8_OUT_DTYPES:
            raise TypeError(f"out must be bfloat16, float16 or float32, got {out.dtype}")
    elif out.dtype != q.dtype:
        raise TypeError(f"out must have q's dtype, {q.dtype}, got {out.dtype}")
    expected = (*q.shape[:-1], dim_v)
    if tuple(out.shape) != expected:
        raise ValueError(f"out must have the result's shape, {expected}, got {tuple(out.shape)}")
    for size, stride in zip(out.shape, out.stride(), strict=True):
        if stride == 0 and size > 1 and out.numel() > 0:
            raise ValueError(
                f"out is written, so it must not be expanded, got strides {out.stride()}"
            )
    if needs_grad or _needs_grad(out):
        raise RuntimeError(
            f"out is for inference, but {'an input' if needs_grad else 'it'} requires a gradient: "
            "call under torch.no_grad(), or without out"
        )


def check_options(call: Call) -> None:
    """Those that every kind of call takes."""
    if call.v is None and call.dim_v > call.k.shape[-1]:
        raise ValueError(
            f"dim_v must be at most the keys' head dim, {call.k.shape[-1]}, got {call.dim_v}"
        )
    if call.key_range is not None:
        _check_key_range(call.q, call.key_range)
    if call.key_indices is not None:
        _check_key_indices(call, call.key_indices)
    if call.sinks is not None:
        _check_sinks(call.q, call.sinks)
    if call.bias is not None:
        _check_bias(call, call.bias)
    if call.alibi_slopes is not None:
        _check_slopes(call, call.alibi_slopes)
    if call.mask_cells is not None:
        _check_mask(call, call.mask_cells)
    if call.k.dtype == FP8:
        fp8_checks.check_options(call)


def _needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def check_tensor_on(device: torch.device, name: str, value: Any) -> None:
    check_tensor(name, value)
    if value.device != device:
        raise ValueError(f"{name} must be on q's device, {device}, got {value.device}")


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    dtype = _autocast_dtype(tensors[0])
    return tensors if dtype is None else [x.to(dtype) if _is_castable(x) else x for x in tensors]


def would_autocast(x: Tensor) -> bool:
    return _autocast_dtype(x) not in (None, x.dtype) and _is_castable(x)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    if device_type is None or not torch.is_autocast_enabled(device_type):
        return None
    return torch.get_autocast_dtype(device_type)


def _is_castable(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float64 and not fp8_checks.is_narrow(x.dtype)


def _check_dtypes(q: Tensor, k: Tensor, v: Tensor) -> None:
    dtype = q.dtype
    if not dtype.is_floating_point:
        raise TypeError(f"q must have a floating-point dtype, got {dtype}")
    if fp8_checks.has_fp8_keys(q, k, v, "k", "v"):
        return
    if k.dtype != dtype:
        raise TypeError(f"k must have q's dtype, {dtype}, got {k.dtype}")
    if v.dtype != dtype:
        raise TypeError(f"v must have q's dtype, {dtype}, got {v.dtype}")


def _check_shapes(q: torch.Size, k: torch.Size, v: torch.Size, packed: bool) -> None:
    for name, shape in (("q", q), ("k", k), ("v", v)):
        check_rank(name, shape, PACKED_AXES if packed else DENSE_AXES)
    if not packed and k[0] != q[0]:
        raise ValueError(f"k must have q's batch size, {q[0]}, got {k[0]}")
    check_heads(q, k, v)


def check_rank(name: str, shape: torch.Size, axes: tuple[str, ...]) -> None:
    if len(shape) != len(axes):
        raise ValueError(
            f"{name} must have {len(axes)} dimensions ({', '.join(axes)}), got shape {tuple(shape)}"
        )


def check_heads(
    q: torch.Size, k: torch.Size, v: torch.Size, k_name: str = "k", v_name: str = "v"
) -> None:
    if k[-1] != q[-1]:
        raise ValueError(f"{k_name} must have q's head dim, {q[-1]}, got {k[-1]}")
    if v[0] != k[0] or v[-3] != k[-3] or v[-2] != k[-2]:
        raise ValueError(
            f"{v_name} must have {k_name}'s shape {tuple(k)} in all but the head dim, "
            f"got {tuple(v)}"
        )
    if q[-1] == 0 or v[-1] == 0:
        name = "q" if q[-1] == 0 else v_name
        raise ValueError(f"{name} must have a head dim of at least 1, got 0")
    heads, kv_heads = q[-2], k[-2]
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        raise ValueError(
            f"{k_name} must have a number of heads that divides q's {heads}, got {kv_heads}"
        )


def check_indices(device: torch.device, name: str, value: Any) -> None:
    check_tensor_on(device, name, value)
    if value.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} must have an integer dtype such as torch.int32, got {value.dtype}")


def check_boundaries(device: torch.device, name: str, value: Any) -> None:
    check_indices(device, name, value)
    if value.ndim != 1 or value.shape[0] == 0:
        raise ValueError(f"{name} must have shape (sequences + 1,), got {tuple(value.shape)}")


def _check_cu_seqlens(device: torch.device, cu_seqlens_q: Any, cu_seqlens_k: Any) -> None:
    check_boundaries(device, "cu_seqlens_q", cu_seqlens_q)
    check_boundaries(device, "cu_seqlens_k", cu_seqlens_k)
    if cu_seqlens_k.shape[0] != cu_seqlens_q.shape[0]:
        raise ValueError(
            f"cu_seqlens_k must have as many entries as cu_seqlens_q, {cu_seqlens_q.shape[0]}, "
            f"got {cu_seqlens_k.shape[0]}"
        )


def _check_key_range(q: Tensor, key_range: Tensor) -> None:
    check_indices(q.device, "key_range", key_range)
    expected = (*q.shape[:-2], 2)
    if tuple(key_range.shape) != expected:
        raise ValueError(
            f"key_range must have shape {expected}, a [lo, hi) for each query row, "
            f"got {tuple(key_range.shape)}"
        )


def _check_key_indices(call: Call, indices: Tensor) -> None:
    check_indices(call.q.device, "key_indices", indices)
    rows, kv_heads = tuple(call.q.shape[:-2]), call.k.shape[-2]
    has_rows = tuple(indices.shape[:-2]) == rows
    if not has_rows or (indices.shape[-2] != 1 and indices.shape[-2] != kv_heads):
        raise ValueError(
            f"key_indices must have the query rows' shape, {rows}, followed by 1 or the "
            f"{kv_heads} KV heads and by the count of keys, got {tuple(indices.shape)}"
        )


def _check_sinks(q: Tensor, sinks: Tensor) -> None:
    check_tensor_on(q.device, "sinks", sinks)
    if not sinks.is_floating_point():
        raise TypeError(f"sinks must have a floating-point dtype, got {sinks.dtype}")
    if sinks.ndim != 1 or sinks.shape[0] != q.shape[-2]:
        raise ValueError(
            f"sinks must have shape ({q.shape[-2]},), a logit for each query head, "
            f"got {tuple(sinks.shape)}"
        )


def _check_bias(call: Call, bias: Tensor) -> None:
    *batch, rows, heads, _ = call.q.shape
    check_tensor_on(call.q.device, "bias", bias)
    if not bias.is_floating_point() and bias.dtype != torch.bool:
        raise TypeError(f"bias must have a floating-point dtype or bool, got {bias.dtype}")
    check_broadcast("bias", bias.shape, (*batch, heads, rows, capacity(call)), "the scores' shape")


def _check_mask(call: Call, cells: Tensor) -> None:
    if call.cu_seqlens_q is not None or call.cache_seqlens is not None:
        raise ValueError(
            "mask is only for `attention`: give a packed or cached call a boolean bias"
        )
    check_tensor_on(call.q.device, "mask", cells)
    check_tensor_on(call.q.device, "mask", call.mask_bits)
    check_broadcast("mask", cells.shape[:2], (call.q.shape[0], call.q.shape[2]), "(batch, heads)")


def _check_slopes(call: Call, slopes: Tensor) -> None:
    q = call.q
    check_tensor_on(q.device, "alibi_slopes", slopes)
    if not slopes.is_floating_point():
        raise TypeError(f"alibi_slopes must have a floating-point dtype, got {slopes.dtype}")
    sequences = sequence_count(call)
    check_broadcast("alibi_slopes", slopes.shape, (sequences, q.shape[-2]), "(sequences, heads)")
    if _needs_grad(slopes):
        raise ValueError(
            "alibi_slopes must not require a gradient: detach it, or build a bias from it"
        )


def check_broadcast(name: str, shape: Sequence[int], full: Sequence[int], meaning: str) -> None:
    fits = len(shape) <= len(full)
    for axis in range(1, min(len(shape), len(full)) + 1):
        fits = fits and (shape[-axis] == full[-axis] or shape[-axis] == 1)
    if not fits:
        raise ValueError(f"{name} must broadcast to {meaning}, {tuple(full)}, got {tuple(shape)}")
