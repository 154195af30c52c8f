"""Refusing an input for its values, which may lie on a device that must not be waited for."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_core.backend import sequences


def require(holds: Tensor, message: str, *, may_wait: bool = False) -> None:
    """Raise `ValueError` unless all of `holds` is true, or assert that on the device.

    A GPU is waited for only with `may_wait` or `FA_CHECK_INPUTS=1`, and never within a graph.
    """
    if not can_read(holds, may_wait=may_wait):
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise ValueError(message)


def can_read(tensor: Tensor, *, may_wait: bool) -> bool:
    if torch.compiler.is_compiling() or tensor.is_meta or sequences.is_capturing(tensor):
        return False
    return may_wait or tensor.is_cpu or sequences.checks_requested(tensor)
