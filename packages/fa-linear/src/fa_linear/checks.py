"""Argument checks that the five functions share.

`torch.compile` traces the `check_*` functions and `autocast`, so sizes may be symbolic there.
`kernel_cu_seqlens` and `check_kernels_accept` run inside the ops, on real tensors.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from fa_core.backend import sequences
from fa_core.backend.checks import INDEX_DTYPES, check_flag, check_tensor, finite_float
from fa_core.backend.sequences import as_int32

__all__ = [
    "as_int32",
    "autocast",
    "check_cu_seqlens",
    "check_delta_inputs",
    "check_flag",
    "check_float",
    "check_indices",
    "check_kernel_head_dims",
    "check_kernels_accept",
    "check_rank",
    "check_same_dtype",
    "check_shape",
    "check_tensor",
    "finite_float",
    "kernel_cu_seqlens",
    "state_dtype",
]

OLDEST_CAPABILITY = (8, 0)
MAX_KERNEL_HEAD_DIM = 256


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the delta rule's state and gates, and of sums, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Cast as `scaled_dot_product_attention` casts its inputs under autocast."""
    device_type = "cuda" if tensors[0].is_cuda else "cpu" if tensors[0].is_cpu else None
    if device_type is None or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(x if x.dtype == torch.float64 else x.to(dtype) for x in tensors)


def _check_tensor_on(name: str, value: Any, device: torch.device | None) -> None:
    check_tensor(name, value)
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} like the other inputs, got {value.device}")


def check_float(name: str, value: Any, device: torch.device | None = None) -> None:
    _check_tensor_on(name, value, device)
    if not value.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {value.dtype}")


def check_indices(name: str, value: Any, device: torch.device) -> None:
    _check_tensor_on(name, value, device)
    if value.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} must have an integer dtype such as torch.int32, got {value.dtype}")


def check_same_dtype(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.dtype != other.dtype:
        raise TypeError(f"{name} must have {other_name}'s dtype, {other.dtype}, got {value.dtype}")


def check_rank(name: str, value: Tensor, *axes: str) -> None:
    if value.ndim != len(axes):
        raise ValueError(
            f"{name} must have {len(axes)} dimensions ({', '.join(axes)}), "
            f"got shape {tuple(value.shape)}"
        )


def check_shape(name: str, value: Tensor, expected: tuple[int, ...], axes: str) -> None:
    """`axes` names the sizes in `expected`, as in `"(batch, seq, dim)"`."""
    if tuple(value.shape) != expected:
        raise ValueError(f"{name} must have shape {axes} = {expected}, got {tuple(value.shape)}")


def check_cu_seqlens(cu_seqlens: Any, batch: int, device: torch.device) -> int:
    """Check `cu_seqlens`, which may be None, and return the number of sequences."""
    if cu_seqlens is None:
        return batch
    check_indices("cu_seqlens", cu_seqlens, device)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(
            f"cu_seqlens must have shape (sequences + 1,), got {tuple(cu_seqlens.shape)}"
        )
    if batch != 1:
        raise ValueError(f"with cu_seqlens the batch size must be 1, got {batch}")
    return cu_seqlens.shape[0] - 1


def check_delta_inputs(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *leading: str
) -> tuple[Tensor, ...]:
    """Check the five inputs of the delta rule and return q, k and v after autocast.

    `leading` names the axes before the heads, such as `"batch", "seq"`.
    """
    check_float("q", q)
    for name, value in (("k", k), ("v", v), ("g", g), ("beta", beta)):
        check_float(name, value, q.device)
    q, k, v = autocast(q, k, v)
    check_same_dtype("k", k, "q", q)
    check_same_dtype("v", v, "q", q)
    check_rank("q", q, *leading, "heads", "dk")
    check_rank("v", v, *leading, "v_heads", "dv")

    axes = ", ".join(leading)
    *tokens, heads, dk = q.shape
    v_heads, dv = v.shape[-2:]
    check_shape("k", k, (*tokens, heads, dk), f"({axes}, heads, dk)")
    check_shape("v", v, (*tokens, v_heads, dv), f"({axes}, v_heads, dv)")
    if g.ndim == v.ndim:
        check_shape("g", g, (*tokens, v_heads, dk), f"({axes}, v_heads, dk)")
    else:
        check_shape("g", g, (*tokens, v_heads), f"({axes}, v_heads)")
    check_shape("beta", beta, (*tokens, v_heads), f"({axes}, v_heads)")
    if dk == 0 or dv == 0:
        raise ValueError(f"{'q' if dk == 0 else 'v'} must have a head dim of at least 1, got 0")
    if v_heads != 0 and (heads == 0 or v_heads % heads != 0):
        raise ValueError(f"v must have a multiple of q's {heads} heads, got {v_heads}")
    return q, k, v


def kernel_cu_seqlens(cu_seqlens: Tensor | None, rows: int) -> Tensor | None:
    """`cu_seqlens` as contiguous int32. Under `FA_CHECK_INPUTS=1`, raise if its values are bad."""
    if cu_seqlens is not None and sequences.checks_requested(cu_seqlens):
        sequences.check("cu_seqlens", cu_seqlens, rows)
    return as_int32(cu_seqlens)


def check_kernels_accept(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    """Raise unless the kernels run on this tensor's device and take its dtype."""
    if not tensor.is_cuda:
        raise ValueError(f"{name} must be on the CPU or a CUDA device, got {tensor.device}")
    if tensor.dtype not in dtypes:
        choices = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must have dtype {choices} on a GPU, got {tensor.dtype}")
    _check_gpu(tensor.device)


def check_kernel_head_dims(q: Tensor, v: Tensor) -> None:
    for name, x in (("q", q), ("v", v)):
        if x.shape[-1] > MAX_KERNEL_HEAD_DIM:
            raise ValueError(
                f"{name} must have a head dim of at most {MAX_KERNEL_HEAD_DIM} on a GPU, "
                f"got {x.shape[-1]}"
            )


@functools.cache
def _check_gpu(device: torch.device) -> None:
    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip is not None or capability < OLDEST_CAPABILITY:
        raise RuntimeError(
            "fa_linear needs an NVIDIA GPU of compute capability 8.0 or newer, but "
            f"{torch.cuda.get_device_name(device)} has {capability[0]}.{capability[1]}"
        )
