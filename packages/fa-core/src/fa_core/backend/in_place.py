"""What the inference functions share, which update a cache or a state in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C import _AutoDispatchBelowAutograd
from torch.autograd import forward_ad

__all__ = ["check_writable", "refuse_gradients", "run"]


def run(op: Any, *arguments: Any) -> Any:
    """Call an op after `refuse_gradients`, which leaves only tangents to its autograd kernel."""
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return op(*arguments)
    with _AutoDispatchBelowAutograd():  # saves a trip through the dispatcher
        return op(*arguments)


def check_writable(name: str, tensor: Tensor) -> None:
    """This runs inside the ops, where strides are never symbolic."""
    strides = tensor.stride()
    if 0 in strides and tensor.numel():
        if any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=True)):
            raise ValueError(
                f"{name} is updated in place, so it must not be expanded, got strides {strides}"
            )


def refuse_gradients(function: str, instead: str, **tensors: Tensor | None) -> None:
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if tensor is not None and tensor.requires_grad:
                raise RuntimeError(
                    f"{function} is for inference, but {name} requires a gradient: call it under "
                    f"torch.no_grad(), or use {instead}"
                )
