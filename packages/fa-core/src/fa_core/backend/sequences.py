"""What the values in `cu_seqlens` mean, and the optional check on them."""

from __future__ import annotations

import os
from itertools import pairwise
from typing import overload

import torch
from torch import Tensor

__all__ = ["as_int32", "boundaries", "check", "checks_requested"]

_VARIABLE = os.environ.encodekey("FA_CHECK_INPUTS")
_OFF = (None, os.environ.encodevalue(""), os.environ.encodevalue("0"))


def boundaries(cu_seqlens: Tensor, total: int) -> Tensor:
    """`cu_seqlens` as every backend reads it: within `[0, total]` and never falling."""
    return cu_seqlens.long().clamp(0, total).cummax(0).values


def spread(values: Tensor, x: Tensor, cu_seqlens: Tensor | None, counting: bool = False) -> Tensor:
    """For each row of `x` its sequence's value, plus its index there if `counting`.

    `x` is `(batch, seq, heads, dim)`, or packed if there are boundaries. Padding gets 0.
    """
    row = torch.arange(x.shape[-3], device=values.device)
    if cu_seqlens is None:
        return values[:, None] + row * counting
    # Rows before the first sequence get the index 0, and rows after the last get len(bounds).
    bounds = boundaries(cu_seqlens, x.shape[0])
    sequence = torch.searchsorted(bounds, row, right=True)
    starts = torch.nn.functional.pad(values - bounds[:-1] * counting, (1, 1))
    return (starts[sequence] + row * counting) * ((sequence > 0) & (sequence < bounds.shape[0]))


@overload
def as_int32(indices: Tensor) -> Tensor: ...


@overload
def as_int32(indices: None) -> None: ...


def as_int32(indices: Tensor | None) -> Tensor | None:
    if indices is None:
        return None
    if indices.dtype == torch.int32:
        return indices.contiguous()
    if indices.dtype == torch.int64:
        indices = indices.clamp(-(2**31), 2**31 - 1)  # a plain cast would wrap
    return indices.to(torch.int32, memory_format=torch.contiguous_format)


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being captured, which forbids reading `tensor` on the host."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def checks_are_on() -> bool:
    # Dynamo notices a new variable in this dict and traces again. In `os.environ` it does not, and
    # there a missing one costs a microsecond.
    return os.environ._data.get(_VARIABLE) not in _OFF  # type: ignore[attr-defined]


def checks_requested(q: Tensor) -> bool:
    return checks_are_on() and not is_capturing(q)


def check(name: str, cu_seqlens: Tensor | None, total: int) -> None:
    """Raise for the first fault in `cu_seqlens`. This waits for the device."""
    values = [] if cu_seqlens is None else cu_seqlens.tolist()
    for index, value in enumerate(values):
        if value < 0:
            raise ValueError(f"{name} must not be negative, but {name}[{index}] is {value}")
        if value > total:
            raise ValueError(
                f"{name} must not run past the tensor's {total} rows, "
                f"but {name}[{index}] is {value}"
            )
    for index, (previous, value) in enumerate(pairwise(values), start=1):
        if value < previous:
            raise ValueError(
                f"{name} must not decrease, but it falls from {previous} to {value} "
                f"at {name}[{index}]"
            )
