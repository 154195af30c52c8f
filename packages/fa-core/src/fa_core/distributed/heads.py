"""Head exchange: each rank trades its shard of all heads for the whole sequence of some."""

from __future__ import annotations

from torch import Tensor

from fa_core import autograd, ops
from fa_core.distributed.layout import Layout
from fa_core.ops import Inputs


def attend(inputs: Inputs, layout: Layout, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    q, k, v = [layout.to_heads(x) for x in (inputs.q, inputs.k, inputs.v)]
    key_range, sinks = ops.as_int32(inputs.key_range), inputs.sinks
    if key_range is not None:
        key_range = layout.gather(key_range, 1)
    if sinks is not None:
        sinks = sinks.narrow(0, layout.group.rank * q.shape[2], q.shape[2])

    packed = inputs.cu_seqlens_q is not None
    if packed:
        q, k, v = q.squeeze(0), k.squeeze(0), v.squeeze(0)
        key_range = None if key_range is None else key_range.squeeze(0)
    out, lse = autograd.attend(inputs._replace(q=q, k=k, v=v, key_range=key_range, sinks=sinks))
    if packed:
        out, lse = out.unsqueeze(0), lse.unsqueeze(0)

    out = layout.to_shards(out).contiguous()
    return out, layout.to_shards(lse.mT).mT.contiguous() if return_lse else None
