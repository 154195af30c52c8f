"""From an op's arguments to the dtypes and layouts that `Call` promises a plan."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core.backend import Call, lse_dtype, sequences
from fa_core.backend.call import FIELDS

_INDICES = [field for field in FIELDS if field.option.indices]


def for_plan(call: Call) -> Call:
    q = call.q
    changed: dict[str, Any] = {}
    for field in _INDICES:
        indices: Any = call[field.position]
        if indices is not None and (indices.dtype != torch.int32 or not indices.is_contiguous()):
            changed[field.name] = sequences.as_int32(indices)
    if call.scale is None:  # left until here, where the head dim is never symbolic
        changed["scale"] = q.shape[-1] ** -0.5
    if call.new_k is not None and not call.new_k.numel():
        changed["new_k"] = changed["new_v"] = None
    if call.sinks is not None:
        changed["sinks"] = call.sinks.to(lse_dtype(q.dtype)).contiguous()
    if call.bias is not None:
        changed["bias"] = call.bias[(None,) * (4 - call.bias.ndim)].to(bias_dtype(call))
    if call.alibi_slopes is not None and q.numel():
        changed["alibi_slopes"] = _by_token(call, call.alibi_slopes.to(lse_dtype(q.dtype)))
    return call._replace(**changed) if changed else call


def bias_dtype(call: Call) -> torch.dtype | None:
    if call.bias is None:
        return None
    is_kept = call.bias.dtype in (torch.bool, call.q.dtype)
    return call.bias.dtype if is_kept else lse_dtype(call.q.dtype)


def _by_token(call: Call, slopes: Tensor) -> Tensor:
    *batch, rows, heads, _ = call.q.shape
    slopes = torch.atleast_2d(slopes).expand(-1, heads).contiguous()
    if call.cu_seqlens_q is None or len(slopes) == 1:
        return slopes[:, None].expand(*batch or [1], rows, heads)
    if not len(slopes):  # no sequence, so no plan will read them
        return slopes
    ends = sequences.boundaries(call.cu_seqlens_q, rows)[1:-1]
    return slopes[torch.bucketize(torch.arange(rows, device=ends.device), ends, right=True)][None]
