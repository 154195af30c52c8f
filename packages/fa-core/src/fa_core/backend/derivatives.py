"""The ops' autograd kernels. No op has a forward mode, so each kernel refuses a tangent.

`torch.library.register_autograd` would drop it, which reads as a derivative of 0. Only the autograd
kernel sees the tangents of every nested `torch.func` transform, and those of an exported program.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from torch._C import _any_requires_grad, _AutoDispatchBelowAutograd
from torch._library.autograd import Info, make_autograd_impl
from torch.autograd import forward_ad
from torch.library import Library

__all__ = ["refuse_backward", "refuse_double_backward", "register_backward", "register_kernel"]


def register_kernel(library: Library, op: Any, function: str, kernel: Callable[..., Any]) -> None:
    """`kernel` takes the op's arguments. `function` is the name by which users know the op."""

    def differentiate(*arguments: Any) -> Any:
        # `torch.func.jvp` refuses an autograd function, even one that has nothing to record.
        if forward_ad._current_level >= 0 and not _any_requires_grad(*arguments):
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
    kernel = make_autograd_impl(op, Info(backward, setup_context))
    library.impl(op, _without_tangents(function, kernel), "Autograd", with_keyset=True)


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
