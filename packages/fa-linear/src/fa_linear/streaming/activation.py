"""Activations and their slopes. `tanh.approx` is cheaper, but loses small values of the sigmoid."""

from cutlass import Float32, cute

from fa_linear._toolkit.primitives.scalar import LOG2_E, exp2


def activate(activation: str | None, value: Float32) -> Float32:
    if activation is None:
        return value
    return value * _sigmoid(value) if activation == "silu" else _sigmoid(value)


def activate_with_slope(activation: str, value: Float32) -> tuple[Float32, Float32]:
    sigmoid = _sigmoid(value)
    if activation == "silu":
        silu = value * sigmoid
        return silu, sigmoid + silu * (1.0 - sigmoid)
    return sigmoid, sigmoid * (1.0 - sigmoid)


def _sigmoid(value: Float32) -> Float32:
    return cute.arch.rcp_approx(1.0 + exp2(value * -LOG2_E))
