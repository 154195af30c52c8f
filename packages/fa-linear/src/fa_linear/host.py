"""The host's side of a launch: types, parameters and the launcher."""

from __future__ import annotations

import functools
from typing import Protocol

import torch
from torch import Tensor

from fa_core.backend import Device, Kernel, Launcher, Variant
from fa_linear import selftest
from fa_linear._toolkit.primitives.sizes import round_up

DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # of the memory-bound kernels
VECTOR_BYTES = 16
CHANNEL_MULTIPLE = 8


class TestedVariant(Variant, Protocol):
    @property
    def suite(self) -> str:
        """Of the self-test, which precedes its first launch on a GPU where it has not run."""


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def padded(channels: int) -> int:
    return round_up(channels, CHANNEL_MULTIPLE)


def padded_head_dim(dim: int) -> int:
    return max(64, 1 << (dim - 1).bit_length())


def dtype_names(*dtypes: torch.dtype) -> str:
    return "-".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def common_dtype(x: Tensor, *others: Tensor | None) -> torch.dtype:
    """The dtype in which a kernel reads `others`: x's if they all have it, or else fp32."""
    alike = all(other is None or other.dtype == x.dtype for other in others)
    return x.dtype if alike else torch.float32


def dense_parameter(tensor: Tensor, dtype: torch.dtype, channels: int) -> Tensor:
    """The tensor, contiguous and aligned, with its first axis zero-padded to `channels`."""
    given = tensor.shape[0]
    in_place = tensor.is_contiguous() and not tensor.data_ptr() % VECTOR_BYTES
    if in_place and given == channels and tensor.dtype == dtype:
        return tensor
    allocate = tensor.new_empty if given == channels else tensor.new_zeros
    copy = allocate((channels, *tensor.shape[1:]), dtype=dtype)
    copy[:given] = tensor
    return copy


def dense_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


def address(tensor: Tensor | None) -> int:
    """Contiguous tensors are passed by address, where 0 is absence. That saves a variant each."""
    return 0 if tensor is None else tensor.data_ptr()


@functools.cache
def arch(device: torch.device) -> str:
    return Device.of(device).arch


@functools.cache
def launcher(variant: TestedVariant, device: torch.device) -> Launcher:
    selftest.FAMILIES[variant.suite].require(device)
    return Kernel(variant, arch(device)).launcher()
