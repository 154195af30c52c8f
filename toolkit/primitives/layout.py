"""Bringing tensors into a layout that kernels can read, and results back out of it."""

from __future__ import annotations

import torch

DIM_MULTIPLE = 8  # 16-bit rows are moved 16 bytes at a time


def readable(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """The tensor itself if it has aligned, contiguous rows of `dim`; else a zero-padded copy."""
    *outer, last = tensor.stride()
    given = tensor.shape[-1]
    strides = 0
    for stride in outer:
        strides |= stride
    if given == dim and last == 1 and not strides % DIM_MULTIPLE and not tensor.data_ptr() % 16:
        return tensor
    copy = (tensor.new_empty if given == dim else tensor.new_zeros)((*tensor.shape[:-1], dim))
    copy[..., :given] = tensor
    return copy


def trimmed(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """Drop the columns that `readable` added."""
    if tensor.shape[-1] == dim:
        return tensor
    return tensor[..., :dim].clone(memory_format=torch.contiguous_format)
