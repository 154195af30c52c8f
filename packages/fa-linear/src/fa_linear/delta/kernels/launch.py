"""The host side: padding, scratch memory and launches. Importing this does not load the DSL."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core.backend import Kernel
from fa_linear import host
from fa_linear._toolkit.primitives.layout import readable, trimmed
from fa_linear._toolkit.primitives.sequence_table import SequenceTable
from fa_linear._toolkit.primitives.sizes import multiprocessors
from fa_linear.delta.call import DeltaCall, DeltaGradients
from fa_linear.delta.kernels.config import tuning_for
from fa_linear.delta.kernels.layouts import CHUNK, SUBTILE, ChunkCheckpoint, ChunkRecord, SplitPoint
from fa_linear.delta.kernels.splits import split_spacing
from fa_linear.delta.kernels.variants import DeltaVariant
from fa_linear.host import address


def kernels(dtype: torch.dtype, dk: int, dv: int, arch: str) -> list[Kernel]:
    """Everything that calls with these head dims can launch."""
    return [
        Kernel(_variant(backward, dtype, dk, dv, packed, arch), arch)
        for packed in (False, True)
        for backward in (False, True)
    ]


def empty_saved(call: DeltaCall) -> list[Tensor]:
    """The records of all chunks. The forward writes every byte."""
    batch, rows, v_heads, _ = call.v.shape
    if call.cu_seqlens is None:
        chunks = batch * ((rows + CHUNK - 1) // CHUNK)
    else:
        chunks = rows // CHUNK + SequenceTable.sequences(call.cu_seqlens.shape[0])
    return [call.v.new_empty((chunks, v_heads, ChunkRecord.BYTES), dtype=torch.uint8)]


def forward(call: DeltaCall) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    saved = empty_saved(call)
    launch = _DeltaLaunch(call, saved[0], backward=False)
    out = call.v.new_empty(launch.v.shape)
    initial = launch.padded_state(call.initial_state)
    final = launch.empty_state() if call.return_final_state else None
    launch(out, address(call.g), address(call.beta), call.scale, *map(address, (initial, final)))
    return trimmed(out, call.v.shape[3]), launch.trimmed_state(final), saved


def backward(
    call: DeltaCall, saved: list[Tensor], dout: Tensor, dfinal_state: Tensor | None
) -> DeltaGradients:
    (records,) = saved
    launch = _DeltaLaunch(call, records, backward=True)
    dk_padded, dv_padded = launch.variant.dk, launch.variant.dv
    dq, dk, dv = (x.new_empty(x.shape) for x in (launch.q, launch.k, launch.v))
    dg, dbeta = (call.g.new_empty(call.g.shape) for _ in range(2))
    checkpoints = records.new_empty(
        (*records.shape[:2], dv_padded // SUBTILE, ChunkCheckpoint(dk_padded).size)
    )
    initial, dfinal = launch.padded_state(call.initial_state), launch.padded_state(dfinal_state)
    dinitial = None if initial is None else launch.empty_state()
    addresses = map(address, (dg, dbeta, checkpoints, initial, dfinal, dinitial))
    launch(dq, dk, dv, readable(dout, dv_padded), *addresses)
    dq, dk, dv = (trimmed(dx, x.shape[3]) for dx, x in ((dq, call.q), (dk, call.k), (dv, call.v)))
    return dq, dk, dv, dg, dbeta, launch.trimmed_state(dinitial)


class _DeltaLaunch:
    """What the forward and the backward share. It keeps their scratch memory alive."""

    def __init__(self, call: DeltaCall, records: Tensor, *, backward: bool) -> None:
        self.call, self.records = call, records
        packed = call.cu_seqlens is not None
        self.device = device = call.q.device
        self.variant = variant = _variant(
            backward, call.q.dtype, call.q.shape[3], call.v.shape[3], packed, host.arch(device)
        )
        self.q, self.k = readable(call.q, variant.dk), readable(call.k, variant.dk)
        self.v = readable(call.v, variant.dv)

        chunks, v_heads, _ = records.shape
        self.spacing = split_spacing(
            variant, chunks, call.q.shape[0], v_heads, multiprocessors(device.index)
        )
        splits = (chunks - 1) // self.spacing * variant.directions * v_heads
        self.splits = (
            records.new_empty((splits, SplitPoint(variant.dk, variant.dv).size)) if splits else None
        )
        table_size = SequenceTable.size(SequenceTable.sequences(call.sequences + 1))
        self.table = records.new_empty(table_size) if packed else None

    def __call__(self, *arguments: Any) -> None:
        host.launcher(self.variant, self.device)(
            self.q,
            self.k,
            self.v,
            self.call.cu_seqlens,
            address(self.table),
            address(self.records),
            self.records.shape[0],
            address(self.splits),
            self.spacing,
            int(self.call.normalize_qk),
            *arguments,
        )

    def empty_state(self) -> Tensor:
        return self.call.g.new_empty((*self.call.state_shape[:2], self.variant.dk, self.variant.dv))

    def padded_state(self, state: Tensor | None) -> Tensor | None:
        if state is None:
            return None
        rows, columns = self.variant.dk - state.shape[2], self.variant.dv - state.shape[3]
        if rows or columns:
            state = torch.nn.functional.pad(state, (0, columns, 0, rows))
        return state.contiguous()

    def trimmed_state(self, state: Tensor | None) -> Tensor | None:
        *_, dk, dv = self.call.state_shape
        if state is None or state.shape[2:] == (dk, dv):
            return state
        return state[:, :, :dk, :dv].clone(memory_format=torch.contiguous_format)


def _variant(
    backward: bool, dtype: torch.dtype, dk: int, dv: int, packed: bool, arch: str
) -> DeltaVariant:
    dk, dv = (max(64, 1 << (dim - 1).bit_length()) for dim in (dk, dv))
    tuning = tuning_for(arch, dk)
    return DeltaVariant(backward, host.dtype_names(dtype), dk, dv, packed, tuning)
