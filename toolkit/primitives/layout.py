"""Bringing tensors into a layout that kernels can read, and results back out of it."""

from __future__ import annotations

import torch

DIM_MULTIPLE = 8  # 16-bit rows are moved 16 bytes at a time
FP8_DIM_MULTIPLE = 16


def is_readable(tensor: torch.Tensor, dim: int) -> bool:
    """Whether it has aligned, contiguous rows of `dim`."""
    *outer, last = tensor.stride()
    if tensor.shape[-1] != dim or last != 1 or tensor.data_ptr() % 16:
        return False
    strides = 0
    for stride in outer:
        strides |= stride
    return not strides % (FP8_DIM_MULTIPLE if tensor.itemsize == 1 else DIM_MULTIPLE)


def readable(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """The tensor itself if it `is_readable`; else a zero-padded copy."""
    if is_readable(tensor, dim):
        return tensor
    given = tensor.shape[-1]
    copy = (tensor.new_empty if given == dim else tensor.new_zeros)((*tensor.shape[:-1], dim))
    copy[..., :given] = tensor
    return copy


def trimmed(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """Drop the columns that `readable` added."""
    if tensor.shape[-1] == dim:
        return tensor
    return tensor[..., :dim].clone(memory_format=torch.contiguous_format)
