"""The precision of softmax statistics."""

from __future__ import annotations

import torch


def lse_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of `lse`, and of accumulation, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
