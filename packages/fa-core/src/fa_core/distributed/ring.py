"""The ring: queries stay, and K and V travel. Each transfer runs during the step before its use.

The backward sends K and V round again, with the sums of their gradients one step behind. So a rank
never holds more than a few shards, whatever the number of ranks.

K and V travel in one buffer. A second launch of NCCL would find the attention kernel in its way.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fa_core.backend import Call, collectives, sequences
from fa_core.backend.sharding import Layout
from fa_core.distributed import schedule
from fa_core.distributed.blocks import Blocks, Outputs, forward_of, share
from fa_core.distributed.schedule import Geometry, Step


def forward(call: Call, layout: Layout) -> tuple[Tensor, Tensor]:
    blocks = Blocks(call, layout.group.size)
    out, lse = _without_keys(call, layout)
    for step, kv, _ in _visits(call, layout):
        for block in step.blocks:
            _merge_into(out[:, block.rows], lse[..., block.rows], *blocks.forward(block, *kv))
    return out.to(call.q.dtype), lse


def backward(call: Call, layout: Layout, results: Outputs) -> list[Tensor]:
    blocks = Blocks(call, layout.group.size)
    dq = call.q.new_zeros(call.q.shape, dtype=results.lse.dtype)
    sums = dq.new_zeros(call.k.numel() + call.v.numel())
    for step, kv, onward in _visits(call, layout):
        terms = []
        for block in step.blocks:
            dq_term, *kv_terms = blocks.backward(block, results, *kv)
            dq[:, block.rows] += dq_term
            terms.append((block.keys, kv_terms))
        if step.distance:
            sums = collectives.wait(sums)
        _add_terms(_apart(sums, call), terms)
        if onward:
            sums = collectives.start_shift(sums, onward, layout.group)
    dk, dv = (x.to(call.q.dtype, copy=True) for x in _apart(collectives.wait(sums), call))
    gradients = [dq.to(call.q.dtype), dk, dv]
    return gradients if call.sinks is None else [*gradients, _dsinks(call.sinks, results)]


def _visits(call: Call, layout: Layout) -> Iterator[tuple[Step, list[Tensor], int]]:
    """Each step, its K and V, and the distance to their next stop, which at last is home."""
    if not call.q.numel():
        return
    sizes = call.q.shape[1], call.k.shape[1], call.window_left, call.window_right
    *steps, last = schedule.steps(Geometry(layout, *sizes))
    shards, joined = [call.k, call.v], _joined(call) if steps else call.k
    for step, following in zip(steps, [*steps, last][1:], strict=True):
        onward = following.distance - step.distance
        arriving = collectives.start_shift(joined, onward, layout.group)
        yield step, shards, onward
        joined = collectives.wait(arriving)
        # In place, so that the caller lets go of the old pair before the next is allocated.
        shards[:] = _apart(joined, call)
    yield last, shards, -last.distance


def _joined(call: Call) -> Tensor:
    joined = call.k.new_empty(call.k.numel() + call.v.numel())
    for part, shard in zip(_apart(joined, call), (call.k, call.v), strict=True):
        part.copy_(shard)
    return joined


def _apart(joined: Tensor, call: Call) -> list[Tensor]:
    """Views in the shapes of k and v."""
    k, v = joined.split([call.k.numel(), call.v.numel()])
    return [k.view(call.k.shape), v.view(call.v.shape)]


def _add_terms(sums: list[Tensor], terms: list[tuple[slice, list[Tensor]]]) -> None:
    for keys, kv_terms in terms:
        for total, term in zip(sums, kv_terms, strict=True):
            total[:, keys] += term


def _without_keys(call: Call, layout: Layout) -> tuple[Tensor, Tensor]:
    """The results before any key, in the dtype of `lse`.

    They come from the op so that, if no backend accepts the call, nothing has been sent yet.
    """
    k, v = call.k[:, :0], call.v[:, :0]
    out, lse = forward_of(call._replace(k=k, v=v, cu_seqlens_q=None, cu_seqlens_k=None))
    if call.cu_seqlens_q is not None and call.sinks is not None:
        rows = lse.shape[-1]
        bounds = sequences.boundaries(call.cu_seqlens_q, rows * layout.group.size)
        chunks = layout.chunks(layout.group.rank, rows)
        row = torch.cat([torch.arange(c.start, c.stop, device=lse.device) for c in chunks])
        lse.masked_fill_((row < bounds[:1]) | (row >= bounds[-1:]), -math.inf)
    return out.to(lse.dtype), lse


def _merge_into(out: Tensor, lse: Tensor, part_out: Tensor, part_lse: Tensor) -> None:
    """`merge_attention` in place, which spares each step several fp32 copies of the output."""
    total = torch.logaddexp(lse, part_lse)
    old, new = (share(x, total).mT[..., None] for x in (lse, part_lse))
    out.mul_(old).addcmul_(part_out, new)
    lse.copy_(total)


def _dsinks(sinks: Tensor, results: Outputs) -> Tensor:
    out, lse, dout, dlse = results
    delta = (out.to(lse.dtype) * dout).sum(-1).mT
    if dlse is not None:
        delta -= dlse
    terms = -share(sinks[:, None].to(lse.dtype), lse) * delta
    return terms.masked_fill(lse == -math.inf, 0).sum((0, 2)).to(sinks.dtype)
