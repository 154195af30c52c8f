"""Refusing an input for its values, which may lie on a device that must not be waited for."""

from __future__ import annotations

import os

import torch
from torch import Tensor


def require(holds: Tensor, message: str, *, may_wait: bool = True) -> None:
    """Raise `ValueError` unless all of `holds` is true, or assert that on the device.

    A GPU is waited for only with `may_wait` or `FA_CHECK_INPUTS=1`, and never within a graph.
    """
    may_wait = may_wait or holds.is_cpu or os.environ.get("FA_CHECK_INPUTS", "0") not in ("", "0")
    if not (may_wait and can_read(holds)):
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(message)


def faults(holds: Tensor, message: str) -> Tensor | None:
    """Raise `ValueError` unless all of `holds` is true. A graph cannot, and gets `~holds`.

    That is for `spoiled`. Unlike a failed assertion, NaN leaves the GPU usable.
    """
    if not can_read(holds):
        return ~holds
    if not holds.all():
        raise ValueError(message)
    return None


def spoiled(x: Tensor, is_fault: Tensor | None) -> Tensor:
    """`x` with NaN at the faults, which broadcast to its leading axes."""
    if is_fault is None:
        return x
    is_fault = is_fault.to(x.device)[(..., *[None] * (x.ndim - is_fault.ndim))]
    return x.masked_fill(is_fault, torch.nan)


def can_read(tensor: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or tensor.is_meta or is_capturing(tensor))


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
