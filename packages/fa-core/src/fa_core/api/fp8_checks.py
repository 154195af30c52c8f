"""The checks of a call with FP8 tensors. `torch.compile` traces all of this."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_core.backend import FP8, Call
from fa_core.backend.call import sequence_count


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether it is a float of 8 bits or fewer, in any format."""
    return dtype.is_floating_point and dtype.itemsize == 1


def check_format(name: str, dtype: torch.dtype) -> None:
    if is_narrow(dtype) and dtype != FP8:
        raise TypeError(f"{name} has dtype {dtype}, but the only FP8 format supported is {FP8}")


def has_fp8_keys(q: Tensor, k: Tensor, v: Tensor, k_name: str, v_name: str) -> bool:
    """Raise for a mix of dtypes with FP8 that no call may have."""
    if k.dtype == v.dtype == q.dtype and not is_narrow(q.dtype):
        return False
    for name, tensor in (("q", q), (k_name, k), (v_name, v)):
        check_format(name, tensor.dtype)
    if (k.dtype == FP8) != (v.dtype == FP8):
        raise TypeError(
            f"{k_name} and {v_name} must both be FP8, or neither, got {k.dtype} and {v.dtype}"
        )
    if q.dtype == FP8 and k.dtype != FP8:
        raise TypeError(f"{k_name} and {v_name} must be FP8 if q is, got {k.dtype}")
    return k.dtype == FP8


def check_options(call: Call) -> None:
    """Of a call whose k and v are FP8."""
    if call.dropout_p > 0:
        raise ValueError(f"FP8 is for inference, so dropout_p must be 0, got {call.dropout_p}")
    scales = {"q_scale": call.q_scale, "k_scale": call.k_scale, "v_scale": call.v_scale}
    for name, scale in scales.items():
        if scale is not None:
            _check_scale(call, name, scale)
    if torch.is_grad_enabled():
        tensors = {"q": call.q, "k": call.k, "v": call.v, "sinks": call.sinks, "bias": call.bias}
        for name, tensor in {**tensors, **scales}.items():
            if tensor is not None and tensor.requires_grad:
                raise RuntimeError(
                    f"attention with FP8 tensors has no gradients, but {name} requires one: "
                    "call it under torch.no_grad(), or dequantise the tensors"
                )


def _check_scale(call: Call, name: str, scale: Tensor) -> None:
    if scale.device != call.q.device:
        raise ValueError(f"{name} must be on q's device, {call.q.device}, got {scale.device}")
    if scale.dtype != torch.float32:
        raise TypeError(f"{name} must have dtype torch.float32, got {scale.dtype}")
    full = (sequence_count(call), call.k.shape[-2])
    if scale.ndim > 2 or tuple(scale.shape) != full[2 - scale.ndim :]:
        raise ValueError(
            f"{name} must have shape (), (kv_heads,) or (sequences, kv_heads), which is {full}, "
            f"got {tuple(scale.shape)}"
        )
