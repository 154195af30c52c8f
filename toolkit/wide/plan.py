"""The plan for wide heads and chosen keys. Its forward runs every call as one on a KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fa_core.backend import Call, Device, Gradients, Kernel, Problem, Results

from ..attention import arguments
from ..attention.arguments import persistent_blocks, prepared, scratch, table_sequences
from ..decode.arguments import KeyLists, SplitLimits
from ..decode.plan import KvCachePlan, KvCacheVariant
from ..primitives.layout import readable, trimmed
from ..primitives.sequence_table import SequenceTable
from ..primitives.sizes import multiprocessors
from . import tiles
from .variants import RECORD_BYTES, GradientVariant


def wide_plan(
    problem: Problem,
    device: Device,
    forward: KvCacheVariant | None = None,
    backward: GradientVariant | None = None,
) -> WidePlan:
    """With the portable kernels, unless the backend has its own."""
    forward = forward or tiles.forward_variant(problem, device)
    backward = backward or tiles.backward_variant(problem, device)
    return WidePlan(forward, device.arch, None, backward if problem.has("backward") else None)


@dataclass(frozen=True)
class WidePlan(KvCachePlan):
    backward_variant: GradientVariant | None

    def kernels(self) -> list[Kernel]:
        return [Kernel(variant, self.arch) for variant in self._variants]

    def describe(self) -> str:
        return ", ".join(variant.name for variant in self._variants)

    def backward(
        self, call: Call, results: Results, dout: Tensor, dlse: Tensor | None
    ) -> Gradients:
        features, variant, given = self.features, self.backward_variant, call
        assert variant is not None
        call = prepared(call, features)
        out, dout = (readable(tensor, features.head_dim_v) for tensor in (results.out, dout))
        lse = results.lse.contiguous()
        dq, dk = call.q.new_empty(call.q.shape), _key_gradient(variant, call.k)
        dv = None if features.latent else _key_gradient(variant, call.v)
        dsinks = None if call.sinks is None else torch.empty_like(lse)
        modifiers = arguments.modifiers(call, features)
        self.load(variant)(
            *arguments.inputs(call),
            *(() if call.key_indices is None else KeyLists.of(call.key_indices)),
            *(out, dout, dq, dk, dv, lse, lse if dlse is None else dlse.contiguous(), dsinks),
            modifiers.bias if modifiers else None,
            int(dlse is not None),
            scratch(call, RECORD_BYTES * lse.numel()),
            scratch(call, SequenceTable.size(table_sequences(call))),
            *variant.own_arguments(call),
        )
        if call.scale != given.scale:  # its sign was moved into q
            dq.neg_()
        return Gradients(
            _like(given.q, dq),
            _like(given.k, dk),
            dq.new_empty(0) if dv is None else _like(given.v, dv),
            None if dsinks is None else dsinks.sum(-1 if features.packed else (0, -1)),
        )

    @property
    def _variants(self) -> list[Any]:
        return [x for x in (self.variant, self.backward_variant) if x is not None]

    def _limits(self, call: Call, routes: bool) -> SplitLimits:
        """A block takes all the registers of a multiprocessor."""
        resident = persistent_blocks(call, multiprocessors(call.q.get_device()))
        return SplitLimits.of(call, self.variant.keys, self.features.head_dim_v, resident, routes)


def _key_gradient(variant: GradientVariant, tensor: Tensor) -> Tensor:
    if variant.sums_dk_dv:
        return tensor.new_zeros(tensor.shape, dtype=torch.float32)
    return tensor.new_empty(tensor.shape)


def _like(tensor: Tensor, gradient: Tensor) -> Tensor:
    return trimmed(gradient.to(tensor.dtype), tensor.shape[-1])
