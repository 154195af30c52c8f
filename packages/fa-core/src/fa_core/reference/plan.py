"""The reference behind the backend contract: it runs a call one group of sequences at a time."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from fa_core.backend import (
    API_VERSION,
    Backend,
    Call,
    Device,
    Gradients,
    Plan,
    Problem,
    Results,
    lse_dtype,
    out_dtype,
)
from fa_core.backend.call import FEATURES
from fa_core.reference import fp8
from fa_core.reference.blocks import BlockedAttention
from fa_core.reference.cache import ReferenceCachePlan
from fa_core.reference.groups import BLOCK_ROWS, groups


class ReferenceBackend(Backend):
    api_version = API_VERSION
    features = FEATURES

    def plan(self, problem: Problem, device: Device) -> Plan:
        plain = ReferencePlan(lse_dtype(problem.dtype))
        return ReferenceCachePlan(plain) if problem.has("kv_cache") else plain


@dataclass(frozen=True)
class ReferencePlan(Plan):
    dtype: torch.dtype  # of the arithmetic

    def forward(self, call: Call) -> Results:
        q = call.q
        *batch, rows, heads, _ = q.shape
        out = q.new_zeros((*batch, rows, heads, call.v.shape[-1]), dtype=out_dtype(call))
        lse = q.new_full((*batch, heads, rows), -math.inf, dtype=self.dtype)
        with _without_autocast(q.device.type):
            call = fp8.dequantised(call, self.dtype)
            for group in groups(call):
                group_out, group_lse = BlockedAttention(call, group, self.dtype).forward()
                group.queries.put(out, group_out)
                group.queries.put(lse.mT, group_lse)
        return Results(out, lse)

    def backward(
        self, call: Call, results: Results, dout: Tensor, dlse: Tensor | None
    ) -> Gradients:
        # The softmax is recomputed without `out`, whose rounding would reach the gradients.
        dq, dk, dv = (x.new_zeros(x.shape) for x in (call.q, call.k, call.v))
        dsinks = None if call.sinks is None else torch.zeros_like(call.sinks)
        dbias = None
        if call.bias is not None and call.bias_needs_grad:
            dbias = results.lse.new_zeros(call.bias.shape)
        with _without_autocast(call.q.device.type):
            for group in groups(call):
                part = BlockedAttention(call, group, self.dtype).backward(
                    group.queries.take(dout),
                    None if dlse is None else group.queries.take(dlse.mT),
                    dbias,
                )
                group.queries.put(dq, part.dq)
                group.keys.put(dk, part.dk)
                group.keys.put(dv, part.dv)
                if dsinks is not None and part.dsinks is not None:
                    dsinks += part.dsinks
        return Gradients(dq, dk, dv, dsinks, dbias)

    def describe(self) -> str:
        return f"plain PyTorch in {self.dtype}, {BLOCK_ROWS} query rows at a time"


def _without_autocast(device_type: str) -> AbstractContextManager[object]:
    if not torch.amp.is_autocast_available(device_type):
        return nullcontext()
    return torch.autocast(device_type, enabled=False)
