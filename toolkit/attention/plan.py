"""The plan of a kernel backend: it lays out inputs, allocates results and scratch, and launches."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from fa_core.backend import BoundForward, Call, Gradients, Kernel, Launcher, Plan, Results, Variant

from ..primitives.layout import readable, trimmed
from ..primitives.sequence_table import Padding, SequenceTable
from ..primitives.sizes import multiprocessors
from . import arguments
from .arguments import KernelModifiers, empty_results, prepared, scratch
from .features import Features
from .workspace import QueryGradientSums, RowRecord

_BUSY_WAVES = 2  # of key tiles, below which the backward shares a GQA group out among blocks
_MOST_PADDING_BYTES = 128 << 20


class Tiles(Protocol):
    @property
    def features(self) -> Features: ...

    @property
    def rows(self) -> int: ...

    @property
    def keys(self) -> int: ...


class TiledVariant(Variant, Tiles, Protocol):
    pass


class BackwardVariant(TiledVariant, Protocol):
    @property
    def deterministic(self) -> bool: ...

    @property
    def record(self) -> RowRecord: ...

    @property
    def sums_dq(self) -> bool:
        """Whether key tiles add dQ to sums in memory. If not, dQ has a pass of its own."""


class Gating(NamedTuple):
    """For a kernel whose sums of dQ have gates."""

    gated: bool = False  # the first key tile stores dQ, so the sums need no clearing
    staggered: bool = False  # the `Schedule` starts it well before the others


@dataclass(frozen=True)
class KernelPlan(Plan):
    forward_variant: TiledVariant
    backward_variant: BackwardVariant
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
        self._forward(*arguments.inputs(call), *modifiers, out, lse, *_schedule(call))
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
        shares = _group_shares(call, variant.keys)
        dq = call.q.new_empty(call.q.shape)
        dk, dv = (
            t.new_empty((*t.shape[:-2], t.shape[-2] * shares, t.shape[-1])) for t in call[1:3]
        )
        dsinks = None if call.sinks is None else torch.empty_like(lse)
        dbias = arguments.bias_sums(call, variant.deterministic)
        by_row = (out, dout, dq, dk, dv, lse, lse if dlse is None else dlse.contiguous(), dsinks)
        modifiers = (
            arguments.modifiers(call, results.statistics, dbias) if features.modified else ()
        )
        gating = tuple(map(int, self.gating(call)))
        for part in _Part(call, modifiers, by_row).divided(_most_sequences(call, variant)):
            self._backward(
                *(
                    *arguments.inputs(part.call),
                    *part.modifiers,
                    *part.by_row,
                    int(dlse is not None),
                ),
                *_gradient_workspace(part.call, variant),
                *(*gating, *part.padding, *_schedule(part.call)),
            )
        if call.scale != given.scale:  # its sign was moved into q
            dq.neg_()
        if shares > 1:
            dk, dv = (t.unflatten(-2, (-1, shares)).sum(-2) for t in (dk, dv))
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


class _Part(NamedTuple):
    """The sequences that one launch of the backward serves."""

    call: Call
    modifiers: KernelModifiers | tuple[()]
    by_row: tuple[torch.Tensor | None, ...]
    padding: Padding = Padding(1, 1)

    def divided(self, most: int) -> list[_Part]:
        bounds = self.call.cu_seqlens_q
        count = self.call.q.shape[0] if bounds is None else bounds.shape[0] - 1
        if count <= most:
            return [self]
        take = self._of_batch if bounds is None else self._of_packing
        return [take(first, min(first + most, count)) for first in range(0, count, most)]

    def _of_batch(self, first: int, end: int) -> _Part:
        def cut(tensor: torch.Tensor | None) -> Any:
            return None if tensor is None else tensor[first:end]

        call, names = self.call, ("q", "k", "v", "key_range")
        call = call._replace(**{name: cut(getattr(call, name)) for name in names})
        modifiers = self.modifiers and self.modifiers.of_batch(slice(first, end), call.q.shape[1])
        return _Part(call, modifiers, tuple(map(cut, self.by_row)))

    def _of_packing(self, first: int, end: int) -> _Part:
        whole = {name: getattr(self.call, name) for name in ("cu_seqlens_q", "cu_seqlens_k")}
        call = self.call._replace(**{name: x[first : end + 1] for name, x in whole.items()})
        is_last = end + 1 == len(whole["cu_seqlens_q"])
        return self._replace(call=call, padding=Padding(int(first == 0), int(is_last)))


def _most_sequences(call: Call, variant: BackwardVariant) -> int:
    """For one launch of the backward, whose scratch memory pads every sequence."""
    sums = QueryGradientSums(variant.features.head_dim).size(1, 0, 1) if variant.sums_dq else 0
    return max(_MOST_PADDING_BYTES // (call.q.shape[-2] * (variant.record.size + sums)), 1)


def _schedule(call: Call) -> tuple[torch.Tensor, int]:
    """The sequence table and the number of multiprocessors."""
    packed_sequences = 0 if call.cu_seqlens_q is None else _sequence_count(call)
    table = scratch(call, SequenceTable.size(packed_sequences))
    return table, multiprocessors(call.q.get_device())


def _gradient_workspace(
    call: Call, variant: BackwardVariant
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The row records, the dQ sums, and a bound on the number of query tiles."""
    heads, tiles = call.q.shape[-2], _most_tiles(call, call.q, variant.rows)
    sums = QueryGradientSums(variant.features.head_dim)
    records_size = variant.record.offset(0, tiles, heads)
    sums_size = sums.size(heads, call.q.shape[:-2].numel(), _sequence_count(call))
    if not variant.sums_dq:  # the rows' out . dout take their place
        sums_size = 4 * call.q.shape[:-1].numel()
    return scratch(call, records_size), scratch(call, sums_size), tiles


def _group_shares(call: Call, keys: int) -> int:
    """Among how many blocks to divide the query heads of one key tile, to fill the GPU."""
    kv_heads = call.k.shape[-2]
    group = call.q.shape[-2] // kv_heads
    tiles = _most_tiles(call, call.k, keys) * kv_heads
    wanted = _BUSY_WAVES * multiprocessors(call.q.get_device())
    return next((n for n in range(1, group) if group % n == 0 and n * tiles >= wanted), group)


def _most_tiles(call: Call, tensor: torch.Tensor, tile_rows: int) -> int:
    rows, sequences = tensor.shape[-3], _sequence_count(call)
    if call.cu_seqlens_q is None:
        return sequences * -(-rows // tile_rows)
    return min(rows, rows // tile_rows + sequences)


def _sequence_count(call: Call) -> int:
    if call.cu_seqlens_q is None:
        return call.q.shape[0]
    return int(SequenceTable.sequences(call.cu_seqlens_q.shape[0]))
