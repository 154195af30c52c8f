"""The reference on a KV cache. It gathers each sequence's keys and attends to them on their own."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from fa_core.backend import (
    FP8,
    Call,
    Plan,
    Results,
    capacity,
    lse_dtype,
    out_dtype,
    sequences,
    slots,
)
from fa_core.backend.slots import Request
from fa_core.reference import fp8


@dataclass(frozen=True)
class ReferenceCachePlan(Plan):
    plain: Plan

    def forward(self, call: Call) -> Results:
        if sequences.is_capturing(call.q):
            raise RuntimeError(
                "the reference backend reads cache_seqlens on the host, "
                "so a CUDA graph cannot capture its calls on a KV cache"
            )
        *batch, rows, heads, _ = call.q.shape
        out = call.q.new_zeros((*batch, rows, heads, call.v.shape[-1]), dtype=out_dtype(call))
        lse = call.q.new_full((*batch, heads, rows), -math.inf, dtype=lse_dtype(call.q.dtype))
        requests = list(slots.requests(call))
        lengths = [_append(call, request) for request in requests]
        for request, seq_k in zip(requests, lengths, strict=True):
            if len(call.q[request.rows]):
                out[request.rows], lse.mT[request.rows] = self._attend_one(call, request, seq_k)
        return Results(out, lse)

    def describe(self) -> str:
        return f"{self.plain.describe()}, one sequence at a time"

    def _attend_one(self, call: Call, request: Request, seq_k: int) -> tuple[Tensor, Tensor]:
        """Return `out` and `lse`, both with the heads after the rows."""
        where = slots.locate(call, request.entry, 0, seq_k)
        k, v = (_gather(cache, where)[None] for cache in (call.k, call.v))
        alone = _own_options(call, request, seq_k)._replace(q=call.q[request.rows][None], k=k, v=v)
        out, lse, _ = self.plain.forward(alone)
        return out[0], lse[0].mT


def _append(call: Call, request: Request) -> int:
    """Write the rows that have a slot, and return the sequence's new length."""
    start = min(max(request.length, 0), capacity(call))
    stop = min(start + request.appended, capacity(call))
    if call.new_k is not None and call.new_v is not None:
        pages, rows, exist = slots.locate(call, request.entry, start, stop)
        for cache, new, scale, factor in (
            (call.k, call.new_k, call.k_scale, call.k_factor),
            (call.v, call.new_v, call.v_scale, call.v_factor),
        ):
            own = new[request.rows][: stop - start]
            if cache.dtype == FP8:
                own = fp8.quantised(own, fp8.of_sequence(scale, request.entry), factor)
            fp8.bits(cache)[pages[exist], rows[exist]] = fp8.bits(own)[exist]
    return stop


def _own_options(call: Call, request: Request, seq_k: int) -> Call:
    """Those of a dense call of this one sequence."""
    bias, slopes, key_range, chosen = call.bias, call.alibi_slopes, call.key_range, call.key_indices
    entry, rows = (request.rows, slice(None)) if call.cu_seqlens_q is None else (0, request.rows)
    if bias is not None:
        *batch, total, _, _ = call.q.shape
        bias = bias.expand(*batch or [1], -1, total, capacity(call))[entry, :, rows, :seq_k][None]
    return call._replace(
        cu_seqlens_q=None,
        key_range=None if key_range is None else key_range[request.rows][None],
        key_indices=None if chosen is None else chosen[request.rows][None],
        bias=bias,
        alibi_slopes=None if slopes is None else slopes[entry, rows][None],
        q_scale=fp8.of_sequence(call.q_scale, request.entry),
        k_scale=fp8.of_sequence(call.k_scale, request.entry),
        v_scale=fp8.of_sequence(call.v_scale, request.entry),
    )


def _gather(cache: Tensor, where: slots.Slots) -> Tensor:
    pages, rows, exist = where
    gathered = fp8.bits(cache)[pages * exist, rows]
    return gathered.masked_fill_(~exist[:, None, None], 0).view(cache.dtype)
