"""Sparing eager calls the trip through PyTorch's dispatcher, where nothing watches ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad, profiler

from fa_core.backend import in_place

_PLAIN = (Tensor, torch.nn.Parameter)


def is_unwatched(tensors: Sequence[Tensor | None]) -> bool:
    """Whether the dispatcher would do no more than run an op's kernel. The first is not None."""
    if (
        torch.compiler.is_compiling()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
        or _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _get_tracing_state()
    ):
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_neg()):
            return False
    return tensors[0] is not None and (tensors[0].is_cuda or tensors[0].is_cpu)


def run_step(
    op: Any, kernel: Callable[..., Tensor], tensors: Sequence[Tensor | None], *options: Any
) -> Tensor:
    """Run a step's op, or its `kernel` directly, after `in_place.refuse_gradients`."""
    if is_unwatched(tensors):
        return kernel(*tensors, *options)
    return in_place.run(op, *tensors, *options)
