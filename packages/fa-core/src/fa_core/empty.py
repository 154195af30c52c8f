"""Calls in which no query meets a key. They are answered here, so no backend sees one."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fa_core import sequences
from fa_core.backend import Call, Gradients
from fa_core.precision import lse_dtype


def is_empty(call: Call) -> bool:
    no_sequences = call.cu_seqlens_q is not None and call.cu_seqlens_q.numel() == 1
    return no_sequences or call.q.numel() == 0 or call.k.numel() == 0


def forward(call: Call) -> tuple[Tensor, Tensor]:
    q = call.q
    *batch, rows, heads, _ = q.shape
    out = q.new_zeros((*batch, rows, heads, call.v.shape[-1]))
    lse = q.new_full((*batch, heads, rows), -math.inf, dtype=lse_dtype(q.dtype))
    if call.sinks is not None:
        lse.copy_(call.sinks[:, None])
        if call.cu_seqlens_q is not None:
            bounds = sequences.boundaries(call.cu_seqlens_q, rows)
            row = torch.arange(rows, device=q.device)
            lse.masked_fill_((row < bounds[:1]) | (row >= bounds[-1:]), -math.inf)
    return out, lse


def backward(call: Call, lse: Tensor, dlse: Tensor | None) -> Gradients:
    dq, dk, dv = (x.new_zeros(x.shape) for x in (call.q, call.k, call.v))
    if call.sinks is None:
        return Gradients(dq, dk, dv, None)
    if dlse is None:
        return Gradients(dq, dk, dv, torch.zeros_like(call.sinks))
    # Wherever lse is not -inf, it is the sink itself.
    dsinks = dlse.masked_fill(lse == -math.inf, 0).sum(-1 if lse.ndim == 2 else (0, -1))
    return Gradients(dq, dk, dv, dsinks)
