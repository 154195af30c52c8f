"""The norm on a GPU: lays the inputs out, allocates the results and launches."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_linear import host
from fa_linear._toolkit.primitives.layout import readable, trimmed
from fa_linear.norm.variants import NormVariant
from fa_linear.streaming import tuning


def forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str) -> Tensor:
    (out,), _ = _launch("forward", (x, gate), weight, eps, activation)
    return out


def backward(
    dout: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    (dx, dgate), parts = _launch("backward", (x, gate, dout), weight, eps, activation)
    assert parts is not None
    return dx, dgate, trimmed(parts.sum(0), x.shape[-1]).to(weight.dtype)


def _launch(
    direction: str, inputs: tuple[Tensor, ...], weight: Tensor, eps: float, activation: str
) -> tuple[list[Tensor], Tensor | None]:
    """The results that are shaped like x, and the parts of the weight's gradient."""
    x = inputs[0]
    width, channels = x.shape[-1], host.padded(x.shape[-1])
    rows, weight_dtype = x.numel() // width, host.common_dtype(x, weight)
    *first_passes, variant = NormVariant.choose(direction, x.dtype, weight_dtype, activation, width)
    segments = host.ceil_div(channels, variant.segment)
    resident = tuning.resident_blocks(variant.tuning, variant.shared_bytes, x.device)
    most_blocks = max(1, resident * variant.tuning.waves // segments)
    blocks = min(host.ceil_div(rows, variant.rows_at_once), most_blocks)

    # Two strides cover the heads of a slice of a projection, so that is read in place.
    shape = (-1, x.shape[-2] if x.ndim > 1 else 1, width)
    tensors = [readable(tensor.reshape(shape), channels) for tensor in inputs]
    weight = host.dense_parameter(weight, weight_dtype, channels)
    outputs = [x.new_empty((*x.shape[:-1], channels)) for _ in inputs[1:]]
    parts = sums = None
    if direction == "backward":
        parts = x.new_empty((blocks * variant.rows_at_once, channels), dtype=torch.float32)

    def run(phase: NormVariant, sums: Tensor | None) -> None:
        addresses = map(host.address, (*outputs, weight, parts, sums))
        host.launcher(phase, x.device)(*tensors, *addresses, 1 / width, eps, blocks)

    for first_pass in first_passes:
        by_segment = x.new_empty((rows, segments, variant.sums), dtype=torch.float32)
        run(first_pass, by_segment)
        sums = by_segment.sum(1)
    run(variant, sums)
    return [trimmed(output, width) for output in outputs], parts
