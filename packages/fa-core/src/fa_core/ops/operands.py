"""From an op's arguments to the dtypes and layouts that `Call` promises a plan."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core.backend import Call, lse_dtype, out_dtype, sequences
from fa_core.backend.call import FIELDS

_INDICES = [field.position for field in FIELDS if field.option.indices]
_AT = {field.name: field.position for field in FIELDS}


def for_plan(call: Call) -> Call:
    call = with_values(call)
    q = call.q
    fields: list[Any] = list(call)  # far cheaper than `_replace`
    for position in _INDICES:
        if fields[position] is not None:
            fields[position] = sequences.as_int32(fields[position])
    if call.scale is None:  # left until here, where the head dim is never symbolic
        fields[_AT["scale"]] = q.shape[-1] ** -0.5
    if call.new_k is not None and not call.new_k.numel():
        fields[_AT["new_k"]] = fields[_AT["new_v"]] = None
    if call.sinks is not None:
        fields[_AT["sinks"]] = call.sinks.to(lse_dtype(q.dtype)).contiguous()
    if call.bias is not None:
        bias = call.bias if call.bias.ndim == 4 else call.bias[(None,) * (4 - call.bias.ndim)]
        fields[_AT["bias"]] = bias.to(bias_dtype(call))
    if call.alibi_slopes is not None and q.numel():
        fields[_AT["alibi_slopes"]] = _by_token(call, call.alibi_slopes.to(lse_dtype(q.dtype)))
    return Call._make(fields)


def with_values(call: Call) -> Call:
    """Those of a latent call are views of its keys."""
    if call.v is not None:
        return call
    v, new_v = (None if k is None else k.narrow(-1, 0, call.dim_v) for k in (call.k, call.new_k))
    return call._replace(v=v, new_v=new_v, v_scale=call.k_scale, v_factor=call.k_factor)


def bias_dtype(call: Call) -> torch.dtype | None:
    if call.bias is None:
        return None
    is_kept = call.bias.dtype in (torch.bool, out_dtype(call))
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
