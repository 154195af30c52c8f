"""The norm in plain PyTorch, which is what CPU tensors run."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_linear.checks import state_dtype
from fa_linear.host import dense_copy


def forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str) -> Tensor:
    normed, _ = _normalise(x, eps)
    activated, _ = _activate(gate, activation)
    return dense_copy(weight.to(normed.dtype) * normed * activated, x.dtype)


def backward(
    dout: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    normed, scale = _normalise(x, eps)
    activated, slope = _activate(gate, activation)
    dout, gain = dout.to(normed.dtype), weight.to(normed.dtype)
    dnormed = dout * activated * gain
    dx = scale * (dnormed - normed * (normed * dnormed).mean(-1, keepdim=True))
    dgate = dout * slope * gain * normed
    dweight = (dout * activated * normed).reshape(-1, x.shape[-1]).sum(0)
    return dense_copy(dx, x.dtype), dense_copy(dgate, x.dtype), dweight.to(weight.dtype)


def _normalise(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.to(state_dtype(x.dtype))
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x * scale, scale


def _activate(gate: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The activated gate and its slope."""
    gate = gate.to(state_dtype(gate.dtype))
    sigmoid = gate.sigmoid()
    slope = sigmoid * (1 - sigmoid)
    return (gate * sigmoid, sigmoid + gate * slope) if activation == "silu" else (sigmoid, slope)
