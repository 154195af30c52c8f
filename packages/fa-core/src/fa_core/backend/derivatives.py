"""The ops' autograd kernels. No op has a forward mode, so each kernel refuses a tangent.

`torch.library.register_autograd` would drop it, which reads as a derivative of 0. Only the autograd
kernel sees the tangents of every nested `torch.func` transform, and those of an exported program.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _AutoDispatchBelowAutograd,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch._library.autograd import Info, make_autograd_impl
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.library import Library

from fa_core.backend.schemas import arguments_by_name

__all__ = [
    "record",
    "refuse_backward",
    "refuse_double_backward",
    "register_backward",
    "register_kernel",
]


def register_kernel(library: Library, op: Any, function: str, kernel: Callable[..., Any]) -> None:
    """`kernel` takes the op's arguments, and applies its autograd function through `record`.

    `function` is the name by which users know the op.
    """

    def differentiate(*arguments: Any) -> Any:
        if _is_transformed() and not _needs_recording(arguments):
            with _AutoDispatchBelowAutograd():
                return op(*arguments)
        return kernel(*arguments)

    library.impl(op, _without_tangents(function, differentiate), "Autograd")


def register_backward(
    library: Library,
    op: Any,
    function: str,
    backward: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
) -> None:
    """The last two arguments are those of `torch.library.register_autograd`."""
    untransformed = make_autograd_impl(op, Info(backward, setup_context))

    def forward(ctx: Any, *arguments: Any) -> Any:
        with _AutoDispatchBelowAutograd():
            results = op(*arguments)
        if setup_context is not None:
            setup_context(ctx, arguments, results)
        return tuple(results) if isinstance(results, list) else results

    one_level = _one_level(op.__name__, forward, backward)

    def kernel(keyset: Any, *arguments: Any) -> Any:
        if not (_are_functorch_transforms_active() and _needs_recording(arguments)):
            return untransformed(keyset, *arguments)
        with enable_single_level_autograd_function():
            return one_level.apply(*arguments_by_name(op, arguments, {}).values())

    library.impl(op, _without_tangents(function, kernel), "Autograd", with_keyset=True)


def record(function: Any, *arguments: Any) -> Any:
    """`function.apply` for an autograd kernel. Its forward must call the op below autograd."""
    if not _are_functorch_transforms_active():
        return function.apply(*arguments)
    with enable_single_level_autograd_function():
        return _one_level(function.__name__, function.forward, function.backward).apply(*arguments)


@functools.cache
def _one_level(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    """An autograd function for the current transform of `torch.func` alone.

    An op's autograd kernel runs once for each transform, as those of PyTorch's own ops do.
    """

    def for_outer_levels(ctx: Any, *arguments: Any) -> Any:
        # `apply` has turned both modes off, which would hide the op from the outer transforms.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return forward(ctx, *arguments)

    methods = {"forward": staticmethod(for_outer_levels), "backward": staticmethod(backward)}
    return type(name, (_SingleLevelFunction,), methods)


def _is_transformed() -> bool:
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def _needs_recording(arguments: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and _any_requires_grad(*arguments)


def refuse_double_backward(library: Library, backward_op: Any, function: str) -> None:
    message = f"{function} has no double backward: its gradients cannot be differentiated again"
    register_backward(library, backward_op, function, _raising(message))


def refuse_backward(library: Library, op: Any, function: str) -> None:
    message = f"{function} is for inference, so it has no backward"
    register_backward(library, op, function, _raising(message))


def _raising(message: str) -> Callable[..., NoReturn]:
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise RuntimeError(message)

    return backward


def _without_tangents(function: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(has_tangent, arguments)):
            raise NotImplementedError(
                f"{function} has no forward-mode derivative (jvp), but an input carries a "
                "tangent: use reverse mode, or detach that input"
            )
        return kernel(*arguments)

    return guarded


def has_tangent(argument: object) -> bool:
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None
