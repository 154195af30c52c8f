"""Whether anything in PyTorch watches ops. If not, an eager call may go round its dispatcher."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import is_gradtrackingtensor
from torch.autograd import forward_ad, profiler

__all__ = ["PLAIN_TENSORS", "are_plain", "is_unwatched", "is_watching"]

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def is_watching() -> bool:
    """Whether a compiler, a transform, a mode or the profiler sees every op."""
    return bool(
        torch.compiler.is_compiling()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
        or _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _get_tracing_state()
    )


def are_plain(tensors: Sequence[Any]) -> bool:
    """Whether they need nothing of the dispatcher. All but the first may be None."""
    for tensor in tensors:
        # What `torch.func.vjp` has saved has no memory until the dispatcher unwraps it.
        if tensor is not None and (
            type(tensor) not in PLAIN_TENSORS or tensor.is_neg() or is_gradtrackingtensor(tensor)
        ):
            return False
    return bool(tensors[0].is_cuda or tensors[0].is_cpu)


def is_unwatched(tensors: Sequence[Any]) -> bool:
    """Whether the dispatcher would do no more than run an op's kernel on these tensors."""
    return not is_watching() and are_plain(tensors)
