"""The ring: queries stay, and K and V travel. Each transfer runs during the step before its use.

The backward sends K and V round again, with the sums of their gradients one step behind. So a rank
never holds more than a few shards, whatever the number of ranks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fa_core import ops, sequences
from fa_core.distributed import collectives, schedule
from fa_core.distributed.blocks import Blocks, Results, share
from fa_core.distributed.layout import Layout
from fa_core.distributed.schedule import Geometry, Step
from fa_core.ops import Inputs


def forward(inputs: Inputs, layout: Layout) -> tuple[Tensor, Tensor]:
    blocks = Blocks(inputs, layout.group.size)
    out, lse = _without_keys(inputs, layout)
    for step, kv, _ in _visits(inputs, layout):
        for block in step.blocks:
            _merge_into(out[:, block.rows], lse[..., block.rows], *blocks.forward(block, *kv))
    return out.to(inputs.q.dtype), lse


def backward(inputs: Inputs, layout: Layout, results: Results) -> list[Tensor]:
    blocks = Blocks(inputs, layout.group.size)
    dq, *sums = (x.new_zeros(x.shape, dtype=results.lse.dtype) for x in inputs[:3])
    for step, kv, onward in _visits(inputs, layout):
        terms = []
        for block in step.blocks:
            dq_term, *kv_terms = blocks.backward(block, results, *kv)
            dq[:, block.rows] += dq_term
            terms.append((block.keys, kv_terms))
        if step.distance:
            sums = [collectives.wait(x) for x in sums]
        for keys, kv_terms in terms:
            for total, term in zip(sums, kv_terms, strict=True):
                total[:, keys] += term
        if onward:
            sums = [collectives.start_shift(x, onward, layout.group) for x in sums]
    gradients = [dq.to(inputs.q.dtype), *(collectives.wait(x).to(inputs.q.dtype) for x in sums)]
    return gradients if inputs.sinks is None else [*gradients, _dsinks(inputs.sinks, results)]


def _visits(inputs: Inputs, layout: Layout) -> Iterator[tuple[Step, list[Tensor], int]]:
    """Each step, its K and V, and the distance to their next stop, which at last is home."""
    if not inputs.q.numel():
        return
    shards = [inputs.k, inputs.v]
    sizes = inputs.q.shape[1], inputs.k.shape[1], inputs.window_left, inputs.window_right
    *steps, last = schedule.steps(Geometry(layout, *sizes))
    for step, following in zip(steps, [*steps, last][1:], strict=True):
        onward = following.distance - step.distance
        arriving = [collectives.start_shift(x, onward, layout.group) for x in shards]
        yield step, shards, onward
        # In place, so that the caller lets go of the old pair before the next is allocated.
        shards[:] = [collectives.wait(x) for x in arriving]
    yield last, shards, -last.distance


def _without_keys(inputs: Inputs, layout: Layout) -> tuple[Tensor, Tensor]:
    """The results before any key, in the dtype of `lse`.

    They come from the op so that, if no backend accepts the call, nothing has been sent yet.
    """
    k, v = inputs.k[:, :0], inputs.v[:, :0]
    out, lse = ops.attention_forward(
        *inputs._replace(k=k, v=v, cu_seqlens_q=None, cu_seqlens_k=None)
    )
    if inputs.cu_seqlens_q is not None and inputs.sinks is not None:
        rows = lse.shape[-1]
        bounds = sequences.boundaries(inputs.cu_seqlens_q, rows * layout.group.size)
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


def _dsinks(sinks: Tensor, results: Results) -> Tensor:
    out, lse, dout, dlse = results
    delta = (out.to(lse.dtype) * dout).sum(-1).mT
    if dlse is not None:
        delta -= dlse
    terms = -share(sinks[:, None].to(lse.dtype), lse) * delta
    return terms.masked_fill(lse == -math.inf, 0).sum((0, 2)).to(sinks.dtype)
