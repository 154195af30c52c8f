"""Head exchange: each rank trades its shard of all heads for the whole sequence of some."""

from __future__ import annotations

from torch import Tensor

from fa_core import ops
from fa_core.backend import Call
from fa_core.backend.sequences import as_int32
from fa_core.backend.sharding import Layout


def attend(call: Call, layout: Layout, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    q, k, v = [layout.to_heads(x) for x in (call.q, call.k, call.v)]
    key_range, sinks = as_int32(call.key_range), call.sinks
    if key_range is not None:
        key_range = layout.gather(key_range, 1)
    if sinks is not None:
        sinks = sinks.narrow(0, layout.group.rank * q.shape[2], q.shape[2])

    packed = call.cu_seqlens_q is not None
    if packed:
        q, k, v = q.squeeze(0), k.squeeze(0), v.squeeze(0)
        key_range = None if key_range is None else key_range.squeeze(0)
    out, lse = ops.attend(call._replace(q=q, k=k, v=v, key_range=key_range, sinks=sinks))
    if packed:
        out, lse = out.unsqueeze(0), lse.unsqueeze(0)

    out = layout.to_shards(out).contiguous()
    return out, layout.to_shards(lse.mT).mT.contiguous() if return_lse else None
