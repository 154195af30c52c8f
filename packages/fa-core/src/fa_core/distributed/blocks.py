"""One block of the ring as a call of the single-device ops."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fa_core.backend import OPEN_SIDE, Call, sequences
from fa_core.dispatch.registry import REFERENCE
from fa_core.distributed.schedule import Block
from fa_core.ops.attention import attention


class Outputs(NamedTuple):
    """The results over all keys, and their gradients."""

    out: Tensor
    lse: Tensor
    dout: Tensor
    dlse: Tensor | None

    def of_rows(self, rows: slice) -> Outputs:
        dlse = None if self.dlse is None else self.dlse[..., rows]
        return Outputs(self.out[:, rows], self.lse[..., rows], self.dout[:, rows], dlse)


class Blocks:
    """A rank's queries and masks. `call` has shards, but the whole sequence's `cu_seqlens`."""

    def __init__(self, call: Call, ranks: int) -> None:
        self.call = call
        self.key_range = None if call.key_range is None else call.key_range.long()
        if self.key_range is not None:
            self.key_range = self.key_range.clamp(0, OPEN_SIDE)  # so that moving it cannot wrap
        self.bounds = None
        if call.cu_seqlens_q is not None:
            self.bounds = sequences.boundaries(call.cu_seqlens_q, call.q.shape[1] * ranks)

    def forward(self, block: Block, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = forward_of(self._call(block, k, v))
        return (out, lse) if self.bounds is None else (out[None], lse[None])

    def backward(self, block: Block, results: Outputs, k: Tensor, v: Tensor) -> list[Tensor]:
        """The block's terms of dq, dk and dv."""
        call, results = self._call(block, k, v), results.of_rows(block.rows)
        if self.bounds is not None:
            results = Outputs._make(None if x is None else x[0] for x in results)
        if runs_reference(call):
            call, results = for_reference(call, results)
        gradients: list[Tensor] = attention.backward(*results[:2], None, *results[2:], *call)
        return gradients if self.bounds is None else [x[None] for x in gradients]

    def _call(self, block: Block, k: Tensor, v: Tensor) -> Call:
        q, k, v = self.call.q[:, block.rows], k[:, block.keys], v[:, block.keys]
        call = self.call._replace(q=q, k=k, v=v, sinks=None)
        key_range = None if self.key_range is None else self.key_range[:, block.rows]
        if self.bounds is not None:
            return _packed(call, block, self.bounds, key_range)
        return call._replace(
            key_range=None if key_range is None else key_range - block.first_key,
            window_left=block.window_left,
            window_right=block.window_right,
        )


def forward_of(call: Call) -> tuple[Tensor, Tensor]:
    return attention.forward(*call)[:2]


def runs_reference(call: Call) -> bool:
    return call.q.is_cpu if call.backend is None else call.backend == REFERENCE


def _packed(call: Call, block: Block, bounds: Tensor, key_range: Tensor | None) -> Call:
    """The documents' parts as a packed call, which keeps one's NaN from another.

    Only the device knows where a part lies in its document, so the window becomes a `key_range`.
    """
    q, k, v = call.q[0], call.k[0], call.v[0]
    row = torch.arange(block.first_row, block.first_row + len(q), device=q.device)
    document_start = bounds[(torch.searchsorted(bounds, row, right=True) - 1).clamp(min=0)]
    lo, hi = row - call.window_left, row + call.window_right + 1
    if key_range is not None:
        lo = torch.maximum(lo, document_start + key_range[0, :, 0])
        hi = torch.minimum(hi, document_start + key_range[0, :, 1])
    return call._replace(
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=(bounds - block.first_row).clamp(0, len(q)),
        cu_seqlens_k=(bounds - block.first_key).clamp(0, len(k)),
        key_range=torch.stack([lo, hi], 1) - document_start.clamp(min=block.first_key)[:, None],
        window_left=OPEN_SIDE,
        window_right=OPEN_SIDE,
    )


def for_reference(call: Call, results: Outputs) -> tuple[Call, Outputs]:
    """Kernels take the softmax's weights from `lse`, which gives a block its terms as they are.

    The reference normalises over the block's keys instead, so it needs the gradients of the
    block's own results.
    """
    dtype = results.lse.dtype
    call = call._replace(q=call.q.to(dtype), k=call.k.to(dtype), v=call.v.to(dtype))
    return call, own_outputs(call, results)


def own_outputs(call: Call, results: Outputs) -> Outputs:
    """The results over the call's keys alone, with the gradients that reach them."""
    out, lse = forward_of(call)
    weight, dout = share(lse, results.lse), results.dout.to(lse.dtype)
    dlse = (dout * (out.to(lse.dtype) - results.out)).sum(-1).mT
    if results.dlse is not None:
        dlse += results.dlse
    return Outputs(out, lse, (dout * weight.mT[..., None]).to(out.dtype), dlse * weight)


def share(part: Tensor, lse: Tensor) -> Tensor:
    """The fraction of each row's denominator that a part with this logarithm makes up."""
    return (part - lse).exp().masked_fill(part == -math.inf, 0)
