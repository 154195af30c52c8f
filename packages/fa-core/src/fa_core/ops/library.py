"""Defining ops on a `Call`: their schemas, their fake kernels and their autograd."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _AutoDispatchBelowAutograd
from torch.autograd import forward_ad

from fa_core.backend import (
    Call,
    Gradients,
    Results,
    batching,
    derivatives,
    is_modified,
    lse_dtype,
    out_dtype,
)
from fa_core.backend.call import FIELDS, Field, head_dim_v, tensors_of
from fa_core.ops import batching_rules, fast_path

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
    torch.dtype | None: "ScalarType?",
}
_TENSORS = [field.position for field in FIELDS if field.is_tensor]
_DIFFERENTIABLE = [field for field in FIELDS if field.option.gradient]
_differentiable_of = itemgetter(*(field.position for field in _DIFFERENTIABLE))
_BIAS_ARGUMENT = 1 + [field.name for field in _DIFFERENTIABLE].index("bias")  # of `_Attention`
_RESULTS_SCHEMA = "Tensor out, Tensor lse, Tensor? statistics, Tensor dout, Tensor? dlse, "


def call_schema(*written: str) -> str:
    """The fields of `Call` as an op's arguments. It may write to those that are named."""

    def argument(field: Field) -> str:
        alias = f"({field.name}!)" if field.name in written else ""
        default = f"={field.default}" if field.name in Call._field_defaults else ""
        optional = "?" if field.option.derived else ""
        return f"{_SCHEMA_TYPES[field.type]}{alias}{optional} {field.name}{default}"

    return ", ".join(map(argument, FIELDS))


def define(name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fa_core, name).default
    torch.library.register_fake(op, fake, lib=library)
    return op


def fake_results(*fields: Any) -> tuple[Tensor, Tensor]:
    call = Call(*fields)
    q = call.q
    *batch, rows, heads, _ = q.shape
    out = q.new_empty((*batch, rows, heads, head_dim_v(call)), dtype=out_dtype(call))
    return out, q.new_empty((*batch, heads, rows), dtype=lse_dtype(q.dtype))


def keeps_statistics(call: Call) -> bool:
    return call.needs_grad and is_modified(call)


def with_gradients(call: Call) -> list[Field]:
    """The inputs whose gradients the backward op returns, in order."""
    if not call.bias_needs_grad:
        return [x for x in _DIFFERENTIABLE if call[x.position] is not None and x.name != "bias"]
    return [x for x in _DIFFERENTIABLE if call[x.position] is not None]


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
        derivatives.register_kernel(library, self.forward, _NAME, self._autograd_kernel)
        derivatives.refuse_double_backward(library, self.backward, _NAME)
        batching.register(library, self.forward, batching_rules.forward)
        batching.register(library, self.backward, batching_rules.backward)

    def run(self, call: Call, *extra: Any) -> tuple[Tensor, Tensor]:
        """Return `(out, lse)`. An eager call skips what it can of PyTorch's dispatcher."""
        if fast_path.is_unwatched(call):
            forward = self._directly
        elif (
            torch.compiler.is_compiling()
            or _are_functorch_transforms_active()
            or forward_ad._current_level >= 0
        ):
            return self.forward(*extra, *call)[:2]
        else:
            forward = self._below_autograd
        if not call.needs_grad:
            return forward(call, extra)[:2]
        return _Attention.apply(_Node(self, call, extra, forward, []), *_differentiable_of(call))

    def _directly(self, call: Call, extra: tuple[Any, ...]) -> Any:
        results = self._run_forward(call, *extra)
        return _outputs(call, *results) if keeps_statistics(call) else (*results[:2], None, None)

    def _below_autograd(self, call: Call, extra: tuple[Any, ...]) -> Any:
        with _AutoDispatchBelowAutograd():
            return self.forward(*extra, *call)

    def _autograd_kernel(self, *arguments: Any) -> Any:
        call, extra = Call(*arguments[self._extra :]), arguments[: self._extra]
        slopes = call.alibi_slopes
        if slopes is not None and slopes.requires_grad and torch.is_grad_enabled():
            # The api's check cannot see this through `vmap`.
            raise ValueError("alibi_slopes must not require a gradient: detach it")
        node = _Node(self, call, extra, self._below_autograd, [])
        out, lse = derivatives.record(_Attention, node, *_differentiable_of(call))
        return out, lse, *node.other_outputs

    def differentiate(self, call: Call, extra: tuple[Any, ...], *results: Any) -> list[Tensor]:
        """`results` are the backward op's first arguments."""
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:
            return self.backward(*results, *extra, *call)
        if fast_path.is_unwatched(call, *results):
            return self._gradients(call, extra, *results)
        with _AutoDispatchBelowAutograd():
            return self.backward(*results, *extra, *call)

    def _forward_kernel(self, *arguments: Any) -> tuple[Tensor, ...]:
        call = Call(*arguments[self._extra :])
        return _outputs(call, *self._run_forward(call, *arguments[: self._extra]))

    def _fake_forward(self, *arguments: Any) -> tuple[Tensor, ...]:
        call = Call(*arguments[self._extra :])
        return _outputs(call, *fake_results(*call), None)

    def _backward_kernel(self, *arguments: Any) -> list[Tensor]:
        results, inputs = arguments[:5], arguments[5:]
        return self._gradients(Call(*inputs[self._extra :]), inputs[: self._extra], *results)

    def _gradients(self, call: Call, extra: tuple[Any, ...], *results: Any) -> list[Tensor]:
        gradients = self._run_backward(call, Results(*results[:3]), *results[3:], *extra)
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


class _Node(NamedTuple):
    """What autograd need not see. It takes longer for each argument and each output."""

    op: DifferentiableOp
    call: Call
    extra: tuple[Any, ...]
    forward: Callable[[Call, tuple[Any, ...]], Any]
    other_outputs: list[Tensor]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: _Node, *differentiable: Tensor | None) -> tuple[Tensor, Tensor]:
        call = node.call
        out, lse, statistics, seed = node.forward(call, node.extra)
        node.other_outputs.extend((statistics, seed))
        if call.dropout_seed is not None:
            call = call._replace(dropout_seed=seed)
        kept = statistics if keeps_statistics(call) else None
        ctx.save_for_backward(out, lse, kept, *tensors_of(call))
        ctx.op, ctx.extra, ctx.options = node.op, node.extra, list(call)
        for position in _TENSORS:
            ctx.options[position] = None
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, statistics, *tensors = ctx.saved_tensors
        fields = ctx.options.copy()
        for position, tensor in zip(_TENSORS, tensors, strict=True):
            fields[position] = tensor
        call = Call._make(fields)
        if call.bias is not None:  # a graph traced with a constant one may be run with a parameter
            call = call._replace(bias_needs_grad=ctx.needs_input_grad[_BIAS_ARGUMENT])
        dout = torch.zeros_like(out) if dout is None else dout
        gradients = ctx.op.differentiate(call, ctx.extra, out, lse, statistics, dout, dlse)
        by_name = dict(zip([x.name for x in with_gradients(call)], gradients, strict=True))
        return (None, *[by_name.get(field.name) for field in _DIFFERENTIABLE])
