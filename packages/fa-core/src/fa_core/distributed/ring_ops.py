"""The ring as a pair of ops, so that a compiler leaves its schedule alone.

Traced step by step, the graph would differ from rank to rank and grow with their number. The
backward's transfers would also pass for repeats of the forward's, and every shard would be kept.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core import autograd, derivatives, import_hook, ops
from fa_core.distributed import ring
from fa_core.distributed.blocks import Results
from fa_core.distributed.collectives import Group
from fa_core.distributed.layout import Layout
from fa_core.ops import TENSOR_INPUTS, Inputs

_ARGUMENTS = f"{ops.INPUTS_SCHEMA}, str group, int rank, int size, bool zigzag"
_INPUTS = len(Inputs._fields)
_TAGS = [torch.Tag.pt2_compliant_tag]

ops.library.define(f"ring_forward({_ARGUMENTS}) -> (Tensor, Tensor)", tags=_TAGS)
ops.library.define(
    f"ring_backward(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {_ARGUMENTS}) -> Tensor[]",
    tags=_TAGS,
)
ring_forward = torch.ops.fa_core.ring_forward.default
ring_backward = torch.ops.fa_core.ring_backward.default


def attend(inputs: Inputs, layout: Layout) -> tuple[Tensor, Tensor]:
    return ring_forward(*inputs, *layout.group, layout.zigzag)


def _unpack(arguments: tuple[Any, ...]) -> tuple[Inputs, Layout]:
    *group, zigzag = arguments[_INPUTS:]
    return Inputs._make(arguments[:_INPUTS]), Layout(Group(*group), zigzag)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return ring.forward(*_unpack(arguments))


def _backward(*arguments: Any) -> list[Tensor]:
    return ring.backward(*_unpack(arguments[4:]), Results._make(arguments[:4]))


def _fake_backward(*arguments: Any) -> list[Tensor]:
    return ops.fake_backward(*arguments[: 4 + _INPUTS])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSOR_INPUTS])
    ctx.options = inputs[TENSOR_INPUTS:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    gradients = autograd.by_input(ring_backward(out, lse, dout, dlse, *tensors, *ctx.options))
    return gradients + (None,) * (len(ctx.needs_input_grad) - _INPUTS)


ops.library.impl("ring_forward", _forward, "CompositeExplicitAutograd")
ops.library.impl("ring_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(ring_forward, ops.fake_forward, lib=ops.library)
torch.library.register_fake(ring_backward, _fake_backward, lib=ops.library)
derivatives.register_backward(ops.library, ring_forward, autograd.NAME, _differentiate, _save)
derivatives.refuse_double_backward(ops.library, ring_backward, autograd.NAME)
import_hook.import_after(import_hook.FLOP_COUNTER, "fa_core.distributed.flops")
