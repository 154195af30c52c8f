"""`gated_rms_norm`."""

from __future__ import annotations

from torch import Tensor

from fa_linear import checks
from fa_linear.norm import ops


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, *, eps: float = 1e-6, activation: str = "silu"
) -> Tensor:
    """`weight * x / sqrt(mean(x ** 2) + eps) * activation(gate)`, with the mean over the last axis.

    It is computed in fp32 and rounded once. Gradients reach x, gate and weight, and repeat bit for
    bit. Only the inputs are kept for the backward.

    Args:
        x: `(..., dim)`; on a GPU bf16, fp16 or fp32.
        gate: The shape and dtype of x. Autocast casts these two, but not the weight.
        weight: `(dim,)`, of any float dtype.
        eps: At least 0.
        activation: "silu" (also called "swish") or "sigmoid".

    Returns:
        A tensor with the shape and dtype of x.
    """
    checks.check_float("x", x)
    checks.check_float("gate", gate, x.device)
    checks.check_float("weight", weight, x.device)
    x, gate = checks.autocast(x, gate)
    if x.ndim == 0:
        raise ValueError("x must have shape (..., dim), got ()")
    checks.check_same_dtype("gate", gate, "x", x)
    checks.check_shape("gate", gate, tuple(x.shape), "(..., dim)")
    checks.check_shape("weight", weight, (x.shape[-1],), "(dim,)")
    if eps is None:
        raise TypeError("eps must be a number, got None")
    eps = checks.finite_float("eps", eps)
    if eps < 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    if activation not in ("silu", "swish", "sigmoid"):
        raise ValueError(f'activation must be "silu", "swish" or "sigmoid", got {activation!r}')
    return ops.norm_forward(x, gate, weight, eps, "silu" if activation == "swish" else activation)
