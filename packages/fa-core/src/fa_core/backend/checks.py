"""Checks of single arguments. `torch.compile` traces them, so numbers may be symbolic."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

__all__ = ["INDEX_DTYPES", "check_flag", "check_tensor", "finite_float", "is_integer"]

INDEX_DTYPES = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, (bool, torch.SymBool)):
        kind = type(value)  # NumPy's is called bool too
        package = "numpy." if kind.__module__ == "numpy" else ""
        raise TypeError(f"{name} must be True or False, got {package}{kind.__name__}")


def finite_float(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise TypeError(f"{name} must be a number or None, got {type(value).__name__}")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {number}")
    return number


def is_integer(value: object) -> bool:
    return not isinstance(value, bool) and isinstance(value, (int, torch.SymInt, Integral))
