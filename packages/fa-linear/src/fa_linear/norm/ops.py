"""The norm's `torch.library` ops: schemas, kernels, fake kernels and gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core.backend import derivatives
from fa_linear import checks, host
from fa_linear.library import library
from fa_linear.norm import launch, reference

_TAGS = [torch.Tag.pt2_compliant_tag]
_CALL = "Tensor x, Tensor gate, Tensor weight, float eps, str activation"

library.define(f"norm_forward({_CALL}) -> Tensor", tags=_TAGS)
library.define(f"norm_backward(Tensor dout, {_CALL}) -> (Tensor, Tensor, Tensor)", tags=_TAGS)
norm_forward = torch.ops.fa_linear.norm_forward.default
norm_backward = torch.ops.fa_linear.norm_backward.default


def _forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str) -> Tensor:
    if not x.is_cpu:
        checks.check_kernels_accept("x", x, host.DTYPES)
    if not x.numel():
        return x.new_empty(x.shape)
    return (reference if x.is_cpu else launch).forward(x, gate, weight, eps, activation)


def _backward(
    dout: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    if not x.numel():
        return x.new_empty(x.shape), x.new_empty(x.shape), weight.new_zeros(weight.shape)
    return (reference if x.is_cpu else launch).backward(dout, x, gate, weight, eps, activation)


def _fake_forward(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _fake_backward(dout: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in arguments[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _differentiate(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    return *norm_backward(dout, *ctx.saved_tensors, *ctx.options), None, None


library.impl("norm_forward", _forward, "CompositeExplicitAutograd")
library.impl("norm_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(norm_forward, _fake_forward, lib=library)
torch.library.register_fake(norm_backward, _fake_backward, lib=library)
derivatives.register_backward(library, norm_forward, "gated_rms_norm", _differentiate, _save)
derivatives.refuse_double_backward(library, norm_backward, "gated_rms_norm")
