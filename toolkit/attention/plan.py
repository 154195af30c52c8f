"""The plan of a kernel backend: it lays out inputs, allocates results and scratch, and launches."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from fa_core.backend import BoundForward, Call, Gradients, Kernel, Launcher, Plan, Results

from ..primitives.layout import readable, trimmed
from ..primitives.sequence_table import SequenceTable
from ..primitives.sizes import multiprocessors
from . import arguments
from .arguments import empty_results, prepared, scratch, table_sequences
from .backward_launches import BackwardSlice, allocate_workspace, head_split_count, max_sequences
from .variants import Gating, TiledBackwardVariant, TiledVariant


@dataclass(frozen=True)
class KernelPlan(Plan):
    forward_variant: TiledVariant
    backward_variant: TiledBackwardVariant
    arch: str
    needs_grad: bool

    def kernels(self) -> list[Kernel]:
        return [Kernel(variant, self.arch) for variant in self._variants]

    def describe(self) -> str:
        return ", ".join(variant.name for variant in self._variants)

    def forward(self, call: Call) -> Results:
        features, dim_v = self.forward_variant.features, call.v.shape[-1]
        call = prepared(call, features)
        out, lse = empty_results(call, features)
        statistics = lse.new_empty((*lse.shape, 2)) if features.modified else None
        modifiers = arguments.modifiers(call, statistics) if features.modified else ()
        self._forward(*arguments.inputs(call), *modifiers, out, lse, *_scheduler_arguments(call))
        return Results(trimmed(out, dim_v), lse, statistics)

    def bind(self, call: Call) -> BoundForward | None:
        features = self.forward_variant.features
        if features.modified or prepared(call, features) is not call:
            return None
        launch, options = self._forward, arguments.inputs(call)[3:]
        blocks = multiprocessors(call.q.get_device())
        (batch, rows, heads, _), table_size = call.q.shape, SequenceTable.size(0)
        dim_v, device, dtype = features.head_dim_v, call.q.device, call.q.dtype

        def forward(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
        ) -> tuple[torch.Tensor, torch.Tensor]:
            out = torch.empty(batch, rows, heads, dim_v, dtype=dtype, device=device)
            lse = torch.empty(batch, heads, rows, dtype=torch.float32, device=device)
            table = torch.empty(table_size, dtype=torch.uint8, device=device)
            launch(q, k, v, *options, out, lse, table, blocks)
            return out, lse

        return forward

    def backward(
        self, call: Call, results: Results, dout: torch.Tensor, dlse: torch.Tensor | None
    ) -> Gradients:
        variant, given = self.backward_variant, call
        features = variant.features
        call = prepared(call, features)
        out, dout = (readable(tensor, features.head_dim_v) for tensor in (results.out, dout))
        lse = results.lse.contiguous()
        head_splits = head_split_count(call, variant.keys)
        dq = call.q.new_empty(call.q.shape)
        dk, dv = (
            t.new_empty((*t.shape[:-2], t.shape[-2] * head_splits, t.shape[-1])) for t in call[1:3]
        )
        dsinks = None if call.sinks is None else torch.empty_like(lse)
        dbias = arguments.bias_sums(call, variant.deterministic)
        by_row = (out, dout, dq, dk, dv, lse, lse if dlse is None else dlse.contiguous(), dsinks)
        modifiers = (
            arguments.modifiers(call, results.statistics, dbias) if features.modified else ()
        )
        gating = tuple(map(int, self.gating(call)))
        for part in BackwardSlice(call, modifiers, by_row).divided(max_sequences(call, variant)):
            self._backward(
                *arguments.inputs(part.call),
                *(*part.modifiers, *part.by_row, int(dlse is not None)),
                *allocate_workspace(part.call, variant),
                *(*gating, *part.padding, *_scheduler_arguments(part.call)),
            )
        if call.scale != given.scale:  # its sign was moved into q
            dq.neg_()
        if head_splits > 1:
            dk, dv = (t.unflatten(-2, (-1, head_splits)).sum(-2) for t in (dk, dv))
        if dsinks is not None:
            dsinks = dsinks.sum(-1 if features.packed else (0, -1))
        dq, dk, dv = (trimmed(g, t.shape[-1]) for g, t in zip((dq, dk, dv), given[:3], strict=True))
        if dbias is not None and call.bias is not None:
            dbias = dbias.sum_to_size(call.bias.shape)
        return Gradients(dq, dk, dv, dsinks, dbias)

    def gating(self, call: Call) -> Gating:
        return Gating()

    @property
    def _variants(self) -> list[TiledVariant]:
        return [self.forward_variant, self.backward_variant][: 1 + self.needs_grad]

    @functools.cached_property
    def _forward(self) -> Launcher:
        return Kernel(self.forward_variant, self.arch).launcher()

    @functools.cached_property
    def _backward(self) -> Launcher:
        return Kernel(self.backward_variant, self.arch).launcher()


def _scheduler_arguments(call: Call) -> tuple[torch.Tensor, int]:
    """The sequence table and the number of multiprocessors."""
    packed_sequences = 0 if call.cu_seqlens_q is None else table_sequences(call)
    table = scratch(call, SequenceTable.size(packed_sequences))
    return table, multiprocessors(call.q.get_device())
