"""From FlashAttention's arguments to this library's options."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fa_core.api.options import Window
from fa_core.backend import FP8
from fa_core.backend.derivatives import has_tangent

Options = dict[str, Any]

_SCALES = ("q_scale", "k_scale", "v_scale")


def translate(
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float | None,
    deterministic: bool = False,
    num_splits: int = 0,
    sm_margin: int = 0,
) -> Options:
    softcap, num_splits = plain("softcap", softcap), plain("num_splits", num_splits)
    options = {
        "scale": plain("softmax_scale", softmax_scale),
        "causal": bool(causal),
        "window": _window(window_size),
        "softcap": softcap if softcap is not None and softcap > 0 else None,
        "deterministic": bool(deterministic),
    }
    if (sm_margin := plain("sm_margin", sm_margin)) and sm_margin > 0:
        options["sm_margin"] = sm_margin
    return {**options, "num_splits": num_splits} if num_splits > 0 else options


def scales(tensors: tuple[Tensor, ...], descales: tuple[Tensor | None, ...]) -> Options:
    """Of q, k and v. Engines pass descales beside 16-bit tensors too, where they mean nothing."""
    return {
        name: descale
        for name, x, descale in zip(_SCALES, tensors, descales, strict=True)
        if descale is not None and x.dtype == FP8
    }


def for_parts(options: Options, parts: int) -> Options:
    """The options of a call in which each sequence has become so many."""
    return {
        name: x.repeat_interleave(parts, 0) if name in _SCALES and _is_matrix(x) else x
        for name, x in options.items()
    }


def _is_matrix(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2


def plain(name: str, value: Any) -> Any:
    """FlashAttention reads a tensor of one element as a number, and waits for its device."""
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1:
        raise ValueError(f"{name} must be one number, got a tensor of shape {tuple(value.shape)}")
    if (value.requires_grad and torch.is_grad_enabled()) or has_tangent(value):
        raise ValueError(f"{name} has no derivative, but this tensor asks for one: detach it")
    return value.item()


def _window(sides: Any) -> Any:
    if hasattr(sides, "tolist"):  # a tensor or an array
        return sides.tolist()
    if isinstance(sides, (tuple, list)):
        return tuple(plain("window_size", side) for side in sides)
    return sides


def fa2_lse(lse: Tensor) -> Tensor:
    """FlashAttention 2 marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def refuse(**arguments: object) -> None:
    """Raise for an argument that is not None: to ignore it would change the result."""
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(
                f"{name} is not supported by fa_core: leave it at its default"
            )
