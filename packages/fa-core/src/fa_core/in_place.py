"""Checks for the inference functions, which update a cache or a state in place."""

from __future__ import annotations

import torch
from torch import Tensor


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
