"""The plan of a kernel backend: it lays out inputs, allocates results and scratch, and launches."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Protocol

import torch

from fa_core.backend import (
    Call,
    Gradients,
    Kernel,
    Launcher,
    Plan,
    PreparedBackward,
    PreparedForward,
    Results,
    Variant,
    load_together,
)

from ..primitives.allocation import allocator
from ..primitives.layout import is_readable, readable, trimmed
from ..primitives.sequence_table import Padding, SequenceTable
from ..primitives.sizes import multiprocessors, round_up
from . import arguments
from .arguments import (
    persistent_blocks,
    prepared,
    result_allocators,
    sequence_count,
    table_sequences,
)
from .backward_launches import BackwardSlice, head_split_count, max_sequences, workspace_sizes
from .features import Features
from .mask_arguments import (
    BiasPackingVariant,
    backward_lists_size,
    forward_lists_size,
    mask_tensors,
    with_packed_bias,
)
from .variants import Gating, TiledBackwardVariant, TiledVariant, TileShape

_SCRATCH_ALIGNMENT = 512  # as PyTorch's


class LaunchingPlan(Plan):
    """Every forward, from a function that launches for calls that the kernels can read."""

    @property
    @abstractmethod
    def features(self) -> Features: ...

    @abstractmethod
    def launcher_for(self, call: Call) -> PreparedForward:
        """As `prepare`, for a `prepared` call and a readable `out`. Its own is padded."""

    def forward(self, call: Call) -> Results:
        return self._run(call, None)

    def forward_into(self, call: Call, out: torch.Tensor) -> Results:
        if is_readable(out, self.features.head_dim_v):
            return self._run(call, out)
        return super().forward_into(call, out)

    def prepare(self, call: Call, out: torch.Tensor | None) -> PreparedForward | None:
        features = self.features
        if features.modified or prepared(call, features) is not call:
            return None
        if out is not None and not is_readable(out, features.head_dim_v):
            return None
        return self.launcher_for(call)

    def _run(self, call: Call, out: torch.Tensor | None) -> Results:
        ready = prepared(call, self.features)
        out, lse, statistics = self.launcher_for(ready)(ready, out)
        return Results(trimmed(out, call.v.shape[-1]), lse, statistics)


class KernelChoice(Protocol):
    """Among plans that serve the same calls with other kernels."""

    def plan_for(self, call: Call) -> KernelPlan: ...

    def describe(self) -> str:
        """What is chosen when, if not the first plan's kernels."""


@dataclass(frozen=True)
class KernelPlan(LaunchingPlan):
    forward_variant: TiledVariant
    backward_variant: TiledBackwardVariant
    arch: str
    needs_grad: bool
    packs_bias: bool  # into a block mask
    # What calls of other sizes launch instead.
    alternatives: tuple[Variant, ...] = field(default=(), kw_only=True)
    choice: KernelChoice | None = field(default=None, kw_only=True)

    def kernels(self) -> list[Kernel]:
        packing: list[Any] = [BiasPackingVariant()] * self.packs_bias
        return self._kernels_of([*self._variants, *packing, *self.alternatives])

    def describe(self) -> str:
        own = ", ".join(variant.name for variant in self._variants)
        return f"{own}; {self.choice.describe()}" if self.choice else own

    @property
    def features(self) -> Features:
        return self.forward_variant.features

    def prepare(self, call: Call, out: torch.Tensor | None) -> PreparedForward | None:
        return None if self.packs_bias else super().prepare(call, out)

    def prepare_training(self, call: Call) -> PreparedForward | None:
        return self.prepare(call, None)

    def launcher_for(self, call: Call) -> PreparedForward:
        if not self.packs_bias:
            return self._launcher_for(call)
        packed = with_packed_bias(call, self.arch)
        return lambda _, out: self._launcher_for(packed)(packed, out)

    def _launcher_for(self, call: Call) -> PreparedForward:
        if self.choice:
            return self.choice.plan_for(call)._launcher_for(call)
        variant, launch, modified = self.forward_variant, self._launchers[0], self.features.modified
        numbers = arguments.numbers(call)
        new_out, new_lse = result_allocators(call, self.features)
        new_table = allocator((_table_size(call, variant),), torch.uint8, call.q.device)
        blocks = self.forward_blocks * persistent_blocks(call, multiprocessors(call.q.get_device()))

        def forward(call: Call, out: torch.Tensor | None) -> Results:
            out, lse = new_out() if out is None else out, new_lse()
            statistics = lse.new_empty((*lse.shape, 2)) if modified else None
            modifiers = arguments.modifiers(call, self.features, statistics) if modified else ()
            options = (*numbers, *modifiers, *mask_tensors(call))
            launch(*arguments.tensors(call), *options, out, lse, new_table(), blocks)
            return Results(out, lse, statistics)

        return forward

    def backward(
        self, call: Call, results: Results, dout: torch.Tensor, dlse: torch.Tensor | None
    ) -> Gradients:
        features, given = self.backward_variant.features, call
        call = prepared(with_packed_bias(call, self.arch) if self.packs_bias else call, features)
        out, dout = (readable(tensor, features.head_dim_v) for tensor in (results.out, dout))
        results = Results(out, results.lse.contiguous(), results.statistics)
        dlse = None if dlse is None else dlse.contiguous()
        dq, dk, dv, dsinks, dbias = self._backward_for(call)(call, results, dout, dlse)
        if call.scale != given.scale:  # its sign was moved into q
            dq.neg_()
        dq, dk, dv = (trimmed(g, t.shape[-1]) for g, t in zip((dq, dk, dv), given[:3], strict=True))
        if dbias is not None and call.bias is not None:
            dbias = dbias.sum_to_size(call.bias.shape)
        return Gradients(dq, dk, dv, dsinks, dbias)

    def prepare_backward(
        self, call: Call, results: Results, dout: torch.Tensor, dlse: torch.Tensor | None
    ) -> PreparedBackward | None:
        features = self.backward_variant.features
        in_place = (
            prepared(call, features) is call
            and all(is_readable(x, features.head_dim_v) for x in (results.out, dout))
            and all(x is None or x.is_contiguous() for x in (results.lse, dlse))
        )
        return self._backward_for(call) if in_place else None

    def _backward_for(self, call: Call) -> PreparedBackward:
        """For a `prepared` call and tensors that the kernels can read. Its gradients are padded."""
        if self.choice:
            return self.choice.plan_for(call)._backward_for(call)
        variant, device = self.backward_variant, call.q.device
        features, modified = variant.features, variant.features.modified
        head_splits, most = head_split_count(call, variant.keys), max_sequences(call, variant)
        key_heads = call.k.shape[-2] * head_splits
        new_dq = allocator(call.q.shape, call.q.dtype, device)
        new_dk, new_dv = (
            allocator((*x.shape[:-2], key_heads, x.shape[-1]), x.dtype, device) for x in call[1:3]
        )
        launcher_for = functools.partial(self._slice_launcher, key_heads, self.gating(call))
        launch_whole = launcher_for(call, Padding(1, 1)) if sequence_count(call) <= most else None

        def backward(
            call: Call, results: Results, dout: torch.Tensor, dlse: torch.Tensor | None
        ) -> Gradients:
            out, lse, statistics = results
            dq, dk, dv = new_dq(), new_dk(), new_dv()
            dsinks = None if call.sinks is None else torch.empty_like(lse)
            dbias = arguments.bias_sums(call, variant.deterministic) if modified else None
            modifiers = arguments.modifiers(call, features, statistics, dbias) if modified else ()
            by_row = (out, dout, dq, dk, dv, lse, lse if dlse is None else dlse, dsinks)
            has_dlse = int(dlse is not None)
            if launch_whole:
                launch_whole(call, modifiers, by_row, has_dlse)
            else:
                for part in BackwardSlice(call, modifiers, by_row).divided(most):
                    launcher_for(part.call, part.padding)(*part[:3], has_dlse)
            if head_splits > 1:
                dk, dv = (t.unflatten(-2, (-1, head_splits)).sum(-2) for t in (dk, dv))
            if dsinks is not None:
                dsinks = dsinks.sum(-1 if features.packed else (0, -1))
            return Gradients(dq, dk, dv, dsinks, dbias)

        return backward

    def _slice_launcher(
        self, key_heads: int, gating: Gating, call: Call, padding: Padding
    ) -> Callable[..., None]:
        """It takes the first three fields of a `BackwardSlice`, and whether there is a dlse."""
        launches, variant = self._launchers[1:], self.backward_variant
        numbers = arguments.numbers(call)
        *sizes, tiles = workspace_sizes(call, variant)
        # In one allocation, as each takes the host microseconds.
        parts = (*sizes, _backward_table_size(call, variant, key_heads))
        *starts, size = accumulate(round_up(x, _SCRATCH_ALIGNMENT) for x in parts)
        new_scratch = allocator((size,), torch.uint8, call.q.device)
        constants = (*starts, tiles, *map(int, gating), *padding)
        blocks = persistent_blocks(call, multiprocessors(call.q.get_device()))

        def launch_slice(call: Call, modifiers: Any, by_row: Any, has_dlse: int) -> None:
            inputs = (*arguments.tensors(call), *numbers, *modifiers, *mask_tensors(call))
            given = (*inputs, *by_row, has_dlse, new_scratch(), *constants, blocks)
            for launch in launches:
                launch(*given)

        return launch_slice

    @property
    def forward_blocks(self) -> int:
        """On each multiprocessor."""
        return 1

    def gating(self, call: Call) -> Gating:
        return Gating()

    @property
    def _variants(self) -> list[TiledVariant]:
        """In the order in which they run."""
        backward = (self.backward_variant.dq_variant, self.backward_variant)
        return [self.forward_variant, *filter(None, backward * self.needs_grad)]

    def _kernels_of(self, variants: Iterable[Variant]) -> list[Kernel]:
        return [Kernel(variant, self.arch) for variant in variants]

    @functools.cached_property
    def _launchers(self) -> list[Launcher]:
        """Of the `_variants`, whose last is the slowest to compile."""
        needed = self._kernels_of(self._variants)
        return load_together(needed[::-1], self._kernels_of(self.alternatives))[::-1]


def _backward_table_size(call: Call, variant: TiledBackwardVariant, head_splits: int) -> int:
    """A pass for dQ uses the same memory before."""
    if call.mask_cells is None:
        return _table_size(call, variant)
    is_ordered, apart = variant.deterministic and variant.sums_dq, variant.dq_variant
    size = backward_lists_size(call, variant, head_splits, is_ordered)
    return size if apart is None else max(size, forward_lists_size(call, apart))


def _table_size(call: Call, tile: TileShape) -> int:
    if call.mask_cells is not None:
        return forward_lists_size(call, tile)
    return SequenceTable.size(0 if call.cu_seqlens_q is None else table_sequences(call))
