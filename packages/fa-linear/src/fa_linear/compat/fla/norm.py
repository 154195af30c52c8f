"""fla's gated RMSNorm."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from fa_linear import checks
from fa_linear.compat.unsupported import refuse
from fa_linear.norm.api import gated_rms_norm


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Tensor | tuple[Tensor, Tensor]:
    """`gated_rms_norm` of `x + residual`. With `prenorm`, that sum is a second result."""
    refuse("rms_norm_gated", bias=bias)
    total = x if residual is None else x.to(checks.state_dtype(x.dtype)) + residual
    dtype = torch.promote_types(total.dtype, g.dtype)
    weight = x.new_ones(x.shape[-1]) if weight is None else weight
    gate = g.reshape(x.shape).to(dtype)
    out = gated_rms_norm(total.to(dtype), gate, weight, eps=eps, activation=activation).to(x.dtype)
    if not prenorm:
        return out
    if residual is not None:
        return out, total.to(residual.dtype)
    return out, x.float() if residual_in_fp32 else x


class FusedRMSNormGated(nn.Module):
    """`rms_norm_gated` with its weight. The default `eps` is ten times the function's."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.elementwise_affine = hidden_size, elementwise_affine
        self.eps, self.activation = eps, activation
        ones = torch.ones(hidden_size, device=device, dtype=dtype)
        self.weight = nn.Parameter(ones) if elementwise_affine else None
        self.bias: Tensor | None = None

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        options = (self.activation, residual, prenorm, residual_in_fp32, self.eps)
        return rms_norm_gated(x, g, self.weight, self.bias, *options)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, activation={self.activation!r}"


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """`x / sqrt(sum(x ** 2) + eps)` along the last axis, as PyTorch operations."""
    checks.check_float("x", x)
    wide = x.to(checks.state_dtype(x.dtype))
    return (wide * (wide.square().sum(-1, keepdim=True) + eps).rsqrt()).to(output_dtype or x.dtype)
