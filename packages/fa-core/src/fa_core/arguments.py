"""From a user's arguments to the inputs of the forward op: autocast, checks and defaults.

`torch.compile` traces all of this, so sizes and numbers may be symbolic. They are only compared.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from fa_core.backend import OPEN_SIDE
from fa_core.ops import Inputs

Window = Sequence[int | None]

INDEX_DTYPES = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)
DENSE_AXES = ("batch", "seq", "heads", "dim")
PACKED_AXES = ("total", "heads", "dim")


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: tuple[Tensor | None, Tensor | None] | None,
    key_range: Tensor | None,
    sinks: Tensor | None,
    scale: float | None,
    softcap: float | None,
    causal: bool,
    window: Window | None,
    deterministic: bool,
    backend: str | None,
) -> Inputs:
    """Check a call. `cu_seqlens` is the pair for queries and keys, or None if the call is dense."""
    check_tensor("q", q)
    device = q.device
    check_tensor_on(device, "k", k)
    check_tensor_on(device, "v", v)
    q, k, v = autocast(q, k, v)
    _check_dtypes(q, k, v)
    _check_shapes(q.shape, k.shape, v.shape, packed=cu_seqlens is not None)

    cu_seqlens_q = cu_seqlens_k = None
    if cu_seqlens is not None:
        cu_seqlens_q, cu_seqlens_k = cu_seqlens
        _check_cu_seqlens(device, cu_seqlens_q, cu_seqlens_k)
    check_operands(q, key_range, sinks, backend)
    needs_grad = torch.is_grad_enabled() and (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (sinks is not None and sinks.requires_grad)
    )
    options = plain_options(scale, softcap, causal, window, deterministic)
    return Inputs(
        q, k, v, cu_seqlens_q, cu_seqlens_k, key_range, sinks, *options, needs_grad, backend
    )


def check_operands(
    q: Tensor, key_range: Tensor | None, sinks: Tensor | None, backend: str | None
) -> None:
    """Check the options that reach an op as they are."""
    if key_range is not None:
        _check_key_range(q, key_range)
    if sinks is not None:
        _check_sinks(q, sinks)
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend must be a string or None, got {type(backend).__name__}")


def plain_options(
    scale: float | None,
    softcap: float | None,
    causal: bool,
    window: Window | None,
    deterministic: bool,
) -> tuple[float | None, float, int, int, bool]:
    """An op's `scale`, `softcap`, `window_left`, `window_right` and `deterministic`."""
    check_flag("causal", causal)
    check_flag("deterministic", deterministic)
    left, right = (OPEN_SIDE, OPEN_SIDE) if window is None else _window_sides(window)
    return (
        None if scale is None else finite_float("scale", scale),
        0.0 if softcap is None else _softcap(softcap),
        left,
        0 if causal else right,
        True if deterministic else torch.are_deterministic_algorithms_enabled(),
    )


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_tensor_on(device: torch.device, name: str, value: Any) -> None:
    check_tensor(name, value)
    if value.device != device:
        raise ValueError(f"{name} must be on q's device, {device}, got {value.device}")


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    device_type = "cuda" if tensors[0].is_cuda else "cpu" if tensors[0].is_cpu else None
    if device_type is None or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return [
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors
    ]


def _check_dtypes(q: Tensor, k: Tensor, v: Tensor) -> None:
    dtype = q.dtype
    if not dtype.is_floating_point:
        raise TypeError(f"q must have a floating-point dtype, got {dtype}")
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


def _check_sinks(q: Tensor, sinks: Tensor) -> None:
    check_tensor_on(q.device, "sinks", sinks)
    if not sinks.is_floating_point():
        raise TypeError(f"sinks must have a floating-point dtype, got {sinks.dtype}")
    if sinks.ndim != 1 or sinks.shape[0] != q.shape[-2]:
        raise ValueError(
            f"sinks must have shape ({q.shape[-2]},), a logit for each query head, "
            f"got {tuple(sinks.shape)}"
        )


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, (bool, torch.SymBool)):
        kind = type(value)  # NumPy's is called bool too
        package = "numpy." if kind.__module__ == "numpy" else ""
        raise TypeError(f"{name} must be True or False, got {package}{kind.__name__}")


def finite_float(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise TypeError(f"{name} must be a number or None, got {type(value).__name__}")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {number}")
    return number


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


def is_integer(value: object) -> bool:
    return not isinstance(value, bool) and isinstance(value, (int, torch.SymInt, Integral))


def _window_side(side: Any) -> int:
    if side is None:
        return OPEN_SIDE
    if not is_integer(side):
        raise TypeError(f"window must hold integers or None, got {type(side).__name__}")
    size: int = torch.sym_int(side)
    return size if 0 <= size < OPEN_SIDE else OPEN_SIDE
