"""Uninitialised tensors, for calls that are short of the host's time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Like `torch.empty`, in half its time: Inductor's allocator skips the dispatcher."""
    anywhere = partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type != "cuda":
        return anywhere
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    empty_strided = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    on_current = partial(empty_strided, tuple(shape), tuple(strides[::-1]), dtype)
    index, current = device.index, torch._C._cuda_getDevice
    return lambda: on_current() if current() == index else anywhere()
