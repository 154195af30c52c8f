"""The reference on a KV cache. It gathers each sequence's keys and attends to them on their own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from fa_core import sequences
from fa_core.backend import CacheCall, Modifiers, Plan
from fa_core.kvcache import slots
from fa_core.kvcache.slots import Request
from fa_core.precision import lse_dtype

if TYPE_CHECKING:
    from fa_core.kernels.cache import Kernel


@dataclass(frozen=True)
class ReferenceCachePlan:
    plain: Plan

    def attend(self, call: CacheCall) -> tuple[Tensor, Tensor]:
        if sequences.is_capturing(call.q):
            raise RuntimeError(
                "the reference backend reads cache_seqlens on the host, "
                "so a CUDA graph cannot capture its calls on a KV cache"
            )
        *batch, rows, heads, _ = call.q.shape
        out = call.q.new_zeros((*batch, rows, heads, call.v_cache.shape[-1]))
        lse = call.q.new_full((*batch, heads, rows), -math.inf, dtype=lse_dtype(call.q.dtype))
        requests = list(slots.requests(call))
        lengths = [_append(call, request) for request in requests]
        for request, seq_k in zip(requests, lengths, strict=True):
            if len(call.q[request.rows]):
                out[request.rows], lse.mT[request.rows] = self._attend_one(call, request, seq_k)
        return out, lse

    def kernels(self) -> list[Kernel]:
        return []

    def describe(self) -> str:
        return f"{self.plain.describe()}, one sequence at a time"

    def _attend_one(self, call: CacheCall, request: Request, seq_k: int) -> tuple[Tensor, Tensor]:
        """Return `out` and `lse`, both with the heads after the rows."""
        where = slots.locate(call, request.entry, 0, seq_k)
        k, v = (_gather(cache, where) for cache in (call.k_cache, call.v_cache))
        key_range = None if call.key_range is None else call.key_range[request.rows][None]
        alone = call._replace(cu_seqlens_q=None, key_range=key_range)
        alone = alone._replace(modifiers=_own_modifiers(call, request, seq_k))
        q = call.q[request.rows]
        out, lse = self.plain.forward(slots.plain_call(alone, q[None], k[None], v[None]))
        return out[0], lse[0].mT


def _append(call: CacheCall, request: Request) -> int:
    """Write the rows that have a slot, and return the sequence's new length."""
    capacity = slots.capacity(call)
    start = min(max(request.length, 0), capacity)
    stop = min(start + request.appended, capacity)
    if call.k is not None and call.v is not None:
        pages, rows, exist = slots.locate(call, request.entry, start, stop)
        for cache, new in ((call.k_cache, call.k), (call.v_cache, call.v)):
            cache[pages[exist], rows[exist]] = new[request.rows][: stop - start][exist]
    return stop


def _own_modifiers(call: CacheCall, request: Request, seq_k: int) -> Modifiers | None:
    if call.modifiers is None:
        return None
    bias, slopes = call.modifiers[:2]
    entry, rows = (request.rows, slice(None)) if call.cu_seqlens_q is None else (0, request.rows)
    if bias is not None:
        *batch, total, _, _ = call.q.shape
        bias = bias.expand(*batch or [1], -1, total, slots.capacity(call))
        bias = bias[entry, :, rows, :seq_k][None]
    return Modifiers(bias, None if slopes is None else slopes[entry, rows][None])


def _gather(cache: Tensor, where: slots.Slots) -> Tensor:
    pages, rows, exist = where
    return cache[pages * exist, rows].masked_fill_(~exist[:, None, None], 0)
