"""Calls in which no query meets a key. They are answered here, so no backend sees one."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fa_core.backend import Call, Gradients, Results, capacity, lse_dtype, out_dtype, sequences
from fa_core.backend.call import sequence_count


def is_empty(call: Call) -> bool:
    chooses_none = call.key_indices is not None and call.key_indices.shape[-1] == 0
    return call.q.numel() == 0 or chooses_none or has_no_key(call)


def has_no_key(call: Call) -> bool:
    """On a KV cache: no slot for one."""
    return sequence_count(call) == 0 or call.k.numel() == 0 or capacity(call) == 0


def forward(call: Call) -> Results:
    q = call.q
    *batch, rows, heads, _ = q.shape
    out = q.new_zeros((*batch, rows, heads, call.v.shape[-1]), dtype=out_dtype(call))
    lse = q.new_full((*batch, heads, rows), -math.inf, dtype=lse_dtype(q.dtype))
    if call.sinks is not None:
        lse.copy_(call.sinks[:, None])
        if call.cu_seqlens_q is not None:
            bounds = sequences.boundaries(call.cu_seqlens_q, rows)
            row = torch.arange(rows, device=q.device)
            lse.masked_fill_((row < bounds[:1]) | (row >= bounds[-1:]), -math.inf)
    return Results(out, lse)


def backward(call: Call, lse: Tensor, dlse: Tensor | None) -> Gradients:
    dq, dk, dv = (x.new_zeros(x.shape) for x in (call.q, call.k, call.v))
    dsinks, dbias = (None if x is None else x.new_zeros(x.shape) for x in (call.sinks, call.bias))
    if dsinks is not None and dlse is not None:  # wherever lse is not -inf, it is the sink itself
        dsinks = dlse.masked_fill(lse == -math.inf, 0).sum(-1 if lse.ndim == 2 else (0, -1))
    return Gradients(dq, dk, dv, dsinks, dbias)
