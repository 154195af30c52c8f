"""Defining ops on a `Call`: their schemas, their fake kernels and their autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _AutoDispatchBelowAutograd
from torch.autograd import forward_ad

from fa_core.backend import Call, Gradients, Results, derivatives, is_modified, lse_dtype
from fa_core.backend.call import FIELDS, Field

library = torch.library.Library("fa_core", "DEF")

_NAME = "fa_core attention"
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    float | None: "float?",
    int: "SymInt",
    bool: "bool",
    str | None: "str?",
}
_TENSORS = [field.position for field in FIELDS if field.is_tensor]
_DIFFERENTIABLE = [field for field in FIELDS if field.option.gradient]
_RESULTS_SCHEMA = "Tensor out, Tensor lse, Tensor? statistics, Tensor dout, Tensor? dlse, "


def call_schema(*written: str) -> str:
    """The fields of `Call` as an op's arguments. It may write to those that are named."""

    def argument(field: Field) -> str:
        alias = f"({field.name}!)" if field.name in written else ""
        default = f"={field.default}" if field.name in Call._field_defaults else ""
        return f"{_SCHEMA_TYPES[field.type]}{alias} {field.name}{default}"

    return ", ".join(map(argument, FIELDS))


def define(name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fa_core, name).default
    torch.library.register_fake(op, fake, lib=library)
    return op


def fake_results(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *batch, rows, heads, _ = q.shape
    out = q.new_empty((*batch, rows, heads, v.shape[-1]))
    return out, q.new_empty((*batch, heads, rows), dtype=lse_dtype(q.dtype))


def keeps_statistics(call: Call) -> bool:
    return call.needs_grad and is_modified(call)


def with_gradients(call: Call) -> list[Field]:
    """The inputs whose gradients the backward op returns, in order."""
    given = (field for field in _DIFFERENTIABLE if call[field.position] is not None)
    return [field for field in given if field.name != "bias" or call.bias_needs_grad]


class DifferentiableOp:
    """An op on a `Call`, and the op of its backward.

    The forward returns out, lse, the plan's statistics and dropout's seed, the last two empty if
    they are not needed. With the seed among its results, selective checkpointing saves that too.
    `extra` declares further arguments. They precede the call's, and follow the functions' own.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., Results],
        backward: Callable[..., Gradients],
        extra: tuple[str, ...] = (),
    ) -> None:
        self._run_forward, self._run_backward, self._extra = forward, backward, len(extra)
        inputs = ", ".join((*extra, call_schema()))
        signature = f"({inputs}) -> (Tensor, Tensor, Tensor, Tensor)"
        self.forward = define(name, signature, self._forward_kernel, self._fake_forward)
        signature = f"({_RESULTS_SCHEMA}{inputs}) -> Tensor[]"
        self.backward = define(
            f"{name}_backward", signature, self._backward_kernel, self._fake_backward
        )
        self._record = _autograd_function(self.forward, self.backward, self._extra).apply
        derivatives.register_kernel(library, self.forward, _NAME, self._record)
        derivatives.refuse_double_backward(library, self.backward, _NAME)

    def run(self, call: Call, *extra: Any) -> tuple[Tensor, Tensor]:
        """Return `(out, lse)`."""
        if (
            torch.compiler.is_compiling()
            or _are_functorch_transforms_active()
            or forward_ad._current_level >= 0
        ):
            out, lse, _, _ = self.forward(*extra, *call)
        # Eager calls start at the autograd kernel, or below it. Each step saves a trip through the
        # dispatcher.
        elif call.needs_grad:
            out, lse, _, _ = self._record(*extra, *call)
        else:
            with _AutoDispatchBelowAutograd():
                out, lse, _, _ = self.forward(*extra, *call)
        return out, lse

    def _forward_kernel(self, *arguments: Any) -> tuple[Tensor, ...]:
        call = Call(*arguments[self._extra :])
        return _outputs(call, *self._run_forward(call, *arguments[: self._extra]))

    def _fake_forward(self, *arguments: Any) -> tuple[Tensor, ...]:
        call = Call(*arguments[self._extra :])
        return _outputs(call, *fake_results(*call), None)

    def _backward_kernel(self, *arguments: Any) -> list[Tensor]:
        (out, lse, statistics, dout, dlse), inputs = arguments[:5], arguments[5:]
        call, extra = Call(*inputs[self._extra :]), inputs[: self._extra]
        gradients = self._run_backward(call, Results(out, lse, statistics), dout, dlse, *extra)
        return [
            _like(call[field.position], getattr(gradients, field.option.gradient))
            for field in with_gradients(call)
        ]

    def _fake_backward(self, *arguments: Any) -> list[Tensor]:
        call: Any = Call(*arguments[5 + self._extra :])
        return [call[f.position].new_empty(call[f.position].shape) for f in with_gradients(call)]


def _outputs(call: Call, out: Tensor, lse: Tensor, statistics: Tensor | None) -> tuple[Tensor, ...]:
    if not keeps_statistics(call):
        statistics = lse.new_empty(0)
    elif statistics is None:
        statistics = lse.new_zeros((*lse.shape, 2))
    seed = lse.new_empty(0) if call.dropout_seed is None else call.dropout_seed.clone()
    return out, lse, statistics, seed


def _like(tensor: Any, gradient: Tensor) -> Tensor:
    if gradient.dtype == tensor.dtype and gradient.ndim == tensor.ndim:
        return gradient
    return gradient.to(tensor.dtype).view(tensor.shape)


def _autograd_function(forward_op: Any, backward_op: Any, extra: int) -> Any:
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
            with _AutoDispatchBelowAutograd():
                out, lse, statistics, seed = forward_op(*arguments)
            call = Call(*arguments[extra:])
            if call.dropout_seed is not None:
                call = call._replace(dropout_seed=seed)
            kept = statistics if keeps_statistics(call) else None
            ctx.save_for_backward(out, lse, kept, *[call[position] for position in _TENSORS])
            ctx.extra, ctx.options = arguments[:extra], list(call)
            for position in _TENSORS:
                ctx.options[position] = None
            ctx.mark_non_differentiable(statistics, seed)
            ctx.set_materialize_grads(False)
            return out, lse, statistics, seed

        @staticmethod
        def backward(ctx: Any, dout: Any, dlse: Any, *_: Any) -> tuple[Tensor | None, ...]:
            out, lse, statistics, *tensors = ctx.saved_tensors
            call = _restored(ctx.options, tensors, ctx.needs_input_grad[extra:])
            dout = torch.zeros_like(out) if dout is None else dout
            arguments = (out, lse, statistics, dout, dlse, *ctx.extra, *call)
            if torch.is_grad_enabled() or forward_ad._current_level >= 0:
                gradients = backward_op(*arguments)
            else:
                with _AutoDispatchBelowAutograd():
                    gradients = backward_op(*arguments)
            by_input: list[Tensor | None] = [None] * (extra + len(call))
            for field, gradient in zip(with_gradients(call), gradients, strict=True):
                by_input[extra + field.position] = gradient
            return tuple(by_input)

    return Attention


def _restored(options: list[Any], tensors: list[Any], wanted: tuple[bool, ...]) -> Call:
    fields = options.copy()
    for position, tensor in zip(_TENSORS, tensors, strict=True):
        fields[position] = tensor
    call = Call._make(fields)
    if call.bias is None:
        return call
    # A graph that was traced with a constant bias may be run with one that is trained.
    return call._replace(bias_needs_grad=wanted[Call._fields.index("bias")])
