"""From a user's arguments to the modifiers' inputs to an op. `torch.compile` traces all of this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fa_core import arguments
from fa_core.modifiers.ops import ModifierInputs
from fa_core.ops import Inputs


def prepare(
    inputs: Inputs, bias: Tensor | None, alibi_slopes: Tensor | None, dropout_p: float
) -> ModifierInputs | None:
    """Check the modifiers of a checked call. There is no seed yet."""
    dropout_p = dropout_probability(dropout_p)
    if bias is None and alibi_slopes is None and dropout_p == 0:
        return None
    q, bounds = inputs.q, inputs.cu_seqlens_q
    sequences = q.shape[0] if bounds is None else bounds.shape[0] - 1
    check(q, sequences, inputs.k.shape[-3], bias, alibi_slopes)
    bias_needs_grad = bias is not None and bias.requires_grad and torch.is_grad_enabled()
    return ModifierInputs(bias, alibi_slopes, None, dropout_p, bias_needs_grad)


def check(q: Tensor, sequences: int, keys: int, bias: Any, alibi_slopes: Any) -> None:
    *batch, rows, heads, _ = q.shape
    if bias is not None:
        arguments.check_tensor_on(q.device, "bias", bias)
        if not bias.is_floating_point() and bias.dtype != torch.bool:
            raise TypeError(f"bias must have a floating-point dtype or bool, got {bias.dtype}")
        _check_broadcast("bias", bias.shape, (*batch, heads, rows, keys), "the scores' shape")
    if alibi_slopes is not None:
        arguments.check_tensor_on(q.device, "alibi_slopes", alibi_slopes)
        if not alibi_slopes.is_floating_point():
            raise TypeError(
                f"alibi_slopes must have a floating-point dtype, got {alibi_slopes.dtype}"
            )
        _check_broadcast(
            "alibi_slopes", alibi_slopes.shape, (sequences, heads), "(sequences, heads)"
        )
        if alibi_slopes.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "alibi_slopes must not require a gradient: detach it, or build a bias from it"
            )


def _check_broadcast(name: str, shape: Sequence[int], full: Sequence[int], meaning: str) -> None:
    fits = len(shape) <= len(full)
    for axis in range(1, min(len(shape), len(full)) + 1):
        fits = fits and (shape[-axis] == full[-axis] or shape[-axis] == 1)
    if not fits:
        raise ValueError(f"{name} must broadcast to {meaning}, {tuple(full)}, got {tuple(shape)}")


def dropout_probability(dropout_p: Any) -> float:
    # The default is an int: under `dynamic=True`, reading a float makes Dynamo trace twice.
    if type(dropout_p) is int and dropout_p == 0:
        return 0.0
    probability = 0.0 if dropout_p is None else arguments.finite_float("dropout_p", dropout_p)
    if not 0 <= probability < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {probability}")
    return probability
