"""The host side: padding, scratch memory and launches. Importing this does not load the DSL."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._C import _any_requires_grad

from fa_core.backend import Kernel, compile_ahead
from fa_linear import host, selftest
from fa_linear._toolkit.primitives.allocation import allocator
from fa_linear._toolkit.primitives.layout import is_readable, readable, trimmed
from fa_linear._toolkit.primitives.sequence_table import SequenceTable
from fa_linear._toolkit.primitives.sizes import multiprocessors
from fa_linear.delta.call import DeltaCall, DeltaGradients
from fa_linear.delta.fused.variants import FusedVariant, fuses
from fa_linear.delta.kernels.config import DeltaTuning, tuning_for
from fa_linear.delta.kernels.layouts import CHUNK, SUBTILE, ChunkRecord, SplitPoint
from fa_linear.delta.kernels.variants import DeltaSchedule, DeltaSizes, DeltaVariant
from fa_linear.host import address


def kernels(dtype: torch.dtype, dk: int, dv: int, arch: str) -> list[Kernel]:
    """Everything that calls with these head dims can launch."""
    return [
        Kernel(variant_for(backward, dtype, dk, dv, packed, arch), arch)
        for packed in (False, True)
        for backward in (False, True)
    ]


def empty_saved(call: DeltaCall) -> list[Tensor]:
    """The records of all chunks. The forward writes every byte."""
    return [empty_records(call, ChunkRecord.BYTES)]


def empty_records(call: DeltaCall, size: int) -> Tensor:
    batch, rows, v_heads, _ = call.v.shape
    if call.cu_seqlens is None:
        chunks = batch * ((rows + CHUNK - 1) // CHUNK)
    else:
        chunks = rows // CHUNK + SequenceTable.sequences(call.cu_seqlens.shape[0])
    return call.v.new_empty((chunks, v_heads, size), dtype=torch.uint8)


def forward(call: DeltaCall) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    saved = empty_saved(call)
    launch = DeltaLaunch(call, saved[0], _variant_of(call, backward=False))
    return *launch.forward(), saved


def prepare_forward(call: DeltaCall) -> Callable[[DeltaCall], tuple[Tensor, Tensor | None]] | None:
    """For calls with q, k and v like these, if the kernels read them where they are."""
    variant, device = _variant_of(call, backward=False), call.q.device
    if not all(map(is_readable, call[:3], (variant.dk, variant.dk, variant.dv))):
        return None
    launch = host.launcher(variant, device)
    first = DeltaLaunch(call, empty_records(call, ChunkRecord.BYTES), variant)
    chunks, scheduled = first.records.shape[0], tuple(map(int, first.schedule))
    new_records, new_out = (allocator(x.shape, x.dtype, device) for x in (first.records, call.v))
    new_table, new_splits = (
        None if x is None else allocator(x.shape, x.dtype, device)
        for x in (first.table, first.splits)
    )
    new_state = allocator(call.state_shape, torch.float32, device)

    def forward(call: DeltaCall) -> tuple[Tensor, Tensor | None]:
        q, k, v, g, beta, cu_seqlens, initial, scale, normalize_qk, return_final_state = call
        table, splits = new_table() if new_table else None, new_splits() if new_splits else None
        records, out, final = new_records(), new_out(), new_state() if return_final_state else None
        launch(
            *(q, k, v, cu_seqlens, address(table), records.data_ptr(), chunks, address(splits)),
            *(*scheduled, int(normalize_qk), out, g.data_ptr(), beta.data_ptr()),
            *(scale, address(initial), address(final)),
        )
        return out, final

    return forward


def backward(
    call: DeltaCall, saved: list[Tensor], dout: Tensor, dfinal_state: Tensor | None
) -> DeltaGradients:
    (records,) = saved
    return DeltaLaunch(call, records, _variant_of(call, backward=True)).backward(dout, dfinal_state)


class DeltaLaunch:
    """A forward or a backward. It keeps their scratch memory alive."""

    def __init__(self, call: DeltaCall, records: Tensor, variant: DeltaVariant) -> None:
        self.call, self.records, self.variant = call, records, variant
        self.device = device = call.q.device
        self.q, self.k = readable(call.q, variant.dk), readable(call.k, variant.dk)
        self.v = readable(call.v, variant.dv)

        chunks, v_heads, _ = records.shape
        sizes = (chunks, call.q.shape[0], v_heads, multiprocessors(device.index))
        self.schedule = schedule(variant, DeltaSizes(*sizes))
        self.split_count = (chunks - 1) // self.schedule.split_spacing
        splits = self.split_count * variant.directions * v_heads
        self.splits = (
            records.new_empty((splits, SplitPoint(variant.dk, variant.dv).size)) if splits else None
        )
        self.table = None
        if variant.packed:
            sequences = SequenceTable.sequences(call.sequences + 1)
            self.table = records.new_empty(SequenceTable.size(sequences))

    def forward(self) -> tuple[Tensor, Tensor | None]:
        call = self.call
        if _any_requires_grad(*call[:5]):
            _compile_backward_ahead(self.variant, self.device)
        out = call.v.new_empty(self.v.shape)
        initial = self._padded_state(call.initial_state)
        final = self._empty_state() if call.return_final_state else None
        self._launch(out, *self.gates, address(initial), address(final))
        return trimmed(out, call.v.shape[3]), self._trimmed_state(final)

    def backward(self, dout: Tensor, dfinal_state: Tensor | None, *more: Any) -> DeltaGradients:
        """`more` are the last arguments of the variant's program."""
        call, variant = self.call, self.variant
        dq, dk, dv, dg, dbeta = (
            x.new_empty(x.shape) for x in (self.q, self.k, self.v, call.g, call.beta)
        )
        chunks, v_heads, _ = self.records.shape
        segments = SequenceTable.sequences(call.sequences + 1) + self.split_count
        # The fused kernels keep a counter for each block after them.
        size = chunks * variant.dv // SUBTILE * variant.checkpoint.size + 4 * segments
        checkpoints = self.records.new_empty(v_heads * size)
        initial, dfinal = self._padded_state(call.initial_state), self._padded_state(dfinal_state)
        dinitial = None if initial is None else self._empty_state()
        addresses = map(address, (dg, dbeta, checkpoints, initial, dfinal, dinitial))
        self._launch(dq, dk, dv, readable(dout, variant.dv), *addresses, *more)
        dq, dk, dv = (trimmed(dx, x.shape[3]) for dx, x in zip((dq, dk, dv), call[:3], strict=True))
        return dq, dk, dv, dg, dbeta, self._trimmed_state(dinitial)

    @property
    def gates(self) -> tuple[int, int, float]:
        return address(self.call.g), address(self.call.beta), self.call.scale

    def _launch(self, *arguments: Any) -> None:
        host.launcher(self.variant, self.device)(
            self.q,
            self.k,
            self.v,
            self.call.cu_seqlens,
            address(self.table),
            address(self.records),
            self.records.shape[0],
            address(self.splits),
            *map(int, self.schedule),
            int(self.call.normalize_qk),
            *arguments,
        )

    def _empty_state(self) -> Tensor:
        return self.call.g.new_empty((*self.call.state_shape[:2], self.variant.dk, self.variant.dv))

    def _padded_state(self, state: Tensor | None) -> Tensor | None:
        if state is None:
            return None
        rows, columns = self.variant.dk - state.shape[2], self.variant.dv - state.shape[3]
        if rows or columns:
            state = torch.nn.functional.pad(state, (0, columns, 0, rows))
        return state.contiguous()

    def _trimmed_state(self, state: Tensor | None) -> Tensor | None:
        if state is None:
            return None
        *_, dk, dv = self.call.state_shape
        if state.shape[2:] == (dk, dv):
            return state
        return state[:, :, :dk, :dv].clone(memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=1024)
def schedule(variant: DeltaVariant, sizes: DeltaSizes) -> DeltaSchedule:
    return variant.schedule(sizes)


@functools.cache
def _compile_backward_ahead(forward: DeltaVariant, device: torch.device) -> None:
    selftest.FAMILIES[forward.suite].require(device)  # first, as it may compile the same kernel
    compile_ahead([Kernel(replace(forward, backward=True), host.arch(device))])


def _variant_of(call: DeltaCall, *, backward: bool) -> DeltaVariant:
    q, packed = call.q, call.cu_seqlens is not None
    return variant_for(backward, q.dtype, q.shape[3], call.v.shape[3], packed, host.arch(q.device))


def variant_for(
    backward: bool, dtype: torch.dtype, dk: int, dv: int, packed: bool, arch: str
) -> DeltaVariant:
    dk = host.padded_head_dim(dk)
    return _tuned_variant(backward, dtype, dk, dv, packed, tuning_for(arch, dk))


@functools.cache
def _tuned_variant(
    backward: bool, dtype: torch.dtype, dk: int, dv: int, packed: bool, tuning: DeltaTuning
) -> DeltaVariant:
    dv = host.padded_head_dim(dv)
    kind = FusedVariant if fuses(tuning, dk, dv) else DeltaVariant
    return kind(backward, host.dtype_names(dtype), dk, dv, packed, tuning)
