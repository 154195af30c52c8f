"""The mathematics of the reference, on one dense batch, a block of query rows at a time.

A block holds whole rows of scores, so its softmax is the plain one and its size is linear in the
number of keys. Inside, queries are laid out as `(batch, kv_heads, group, rows, dim)`, and keys as
`(batch, kv_heads, keys, dim)`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fa_core.backend import Call, Gradients, is_modified
from fa_core.reference import sparsity
from fa_core.reference.groups import BLOCK_ROWS, SequenceGroup
from fa_core.reference.keys import ChosenKeys, SharedKeys
from fa_core.reference.modifiers import BlockModifiers

_GATHERED_AT_ONCE = 1 << 21  # elements of chosen keys


class _Softmax(NamedTuple):
    weights: Tensor
    sink_weights: Tensor
    lse: Tensor
    hidden: Tensor  # the mask: True where a row does not see a key
    tanh: Tensor | None  # of the softcap
    modifiers: BlockModifiers | None

    def dropped(self, weights: Tensor) -> Tensor:
        return weights if self.modifiers is None else self.modifiers.drop(weights)


class BlockedAttention:
    def __init__(self, call: Call, group: SequenceGroup, dtype: torch.dtype) -> None:
        self.call, self.group, self.dtype = call, group, dtype
        assert call.scale is not None
        self.scale = call.scale
        self.kv_heads = call.k.shape[-2]
        self.q = self._split_heads(group.queries.take(call.q))
        self.k = group.keys.take(call.k).to(dtype).transpose(1, 2).contiguous()
        self.v = group.keys.take(call.v).to(dtype).transpose(1, 2).contiguous()
        self.key = torch.arange(self.k.shape[-2], device=self.k.device)
        self.lo, self.hi = self._key_intervals()
        no_sinks = self.q.new_full((call.q.shape[-2],), -math.inf)
        self.sinks = (no_sinks if call.sinks is None else call.sinks).view(self.kv_heads, -1, 1, 1)

    def forward(self) -> tuple[Tensor, Tensor]:
        """Return `out` and `lse`, both with the heads after the rows."""
        out = self.q.new_empty((*self.q.shape[:-1], self.v.shape[-1]))
        lse = self.q.new_empty((*self.q.shape[:-1], 1))
        for rows, keys in self._blocks():
            softmax = self._softmax(rows, keys)
            out[..., rows, :] = keys.combine(softmax.dropped(softmax.weights), self.v)
            lse[..., rows, :] = softmax.lse
        out.masked_fill_(self.lo >= self.hi, 0)
        return _join_heads(out), _join_heads(lse)[..., 0]

    def backward(self, dout: Tensor, dlse: Tensor | None, dbias: Tensor | None) -> Gradients:
        """Return the gradients in the inputs' layout, and add to `dbias`.

        `dlse` has the heads after the rows.
        """
        no_keys = self.lo >= self.hi
        dout = self._split_heads(dout).masked_fill(no_keys, 0)
        dlse = None if dlse is None else self._split_heads(dlse[..., None])
        dq, dk, dv = torch.empty_like(self.q), torch.zeros_like(self.k), torch.zeros_like(self.v)
        dsinks = torch.zeros_like(self.sinks)
        for rows, keys in self._blocks():
            softmax = self._softmax(rows, keys)
            dweights = softmax.dropped(keys.dot(dout[..., rows, :], self.v))
            delta = (softmax.weights * dweights).sum(-1, keepdim=True)
            if dlse is not None:
                delta -= dlse[..., rows, :]
            dscores = dweights.sub_(delta).mul_(softmax.weights)
            if dbias is not None and softmax.modifiers is not None:
                softmax.modifiers.add_gradient(dbias, dscores.masked_fill(softmax.hidden, 0))
            if softmax.tanh is not None:
                dscores *= 1 - softmax.tanh.square()
            dscores.mul_(self.scale).masked_fill_(softmax.hidden, 0)

            dq[..., rows, :] = keys.combine(dscores, self.k)
            keys.add_to(dk, dscores, self.q[..., rows, :])
            keys.add_to(dv, softmax.dropped(softmax.weights), dout[..., rows, :])
            dsinks -= (softmax.sink_weights * delta).sum(-2, keepdim=True).sum(0)
        dq.masked_fill_(no_keys, 0)
        dsinks.masked_fill_(self.sinks == -math.inf, 0)
        return Gradients(_join_heads(dq), dk.transpose(1, 2), dv.transpose(1, 2), dsinks.flatten())

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).transpose(1, 2).unflatten(1, (self.kv_heads, -1)).contiguous()

    def _key_intervals(self) -> tuple[Tensor, Tensor]:
        """Each row's `[lo, hi)`, shaped to broadcast against the scores. Padding sees nothing."""
        call, group = self.call, self.group
        row = torch.arange(self.q.shape[-2], device=self.q.device)
        position = row + group.seq_k - group.seq_q
        lo = (position - call.window_left).clamp(min=0)
        hi = torch.minimum(position + call.window_right + 1, group.seq_k)
        if call.key_range is not None:
            key_range = group.queries.take(call.key_range)
            lo, hi = torch.maximum(lo, key_range[..., 0]), torch.minimum(hi, key_range[..., 1])
        hi = hi.masked_fill(row >= group.seq_q, 0)
        return lo[:, None, None, :, None], hi[:, None, None, :, None]

    def _blocks(self) -> Iterator[tuple[slice, SharedKeys | ChosenKeys]]:
        """Each block's rows, and the keys that the masks leave them."""
        if self.call.key_indices is None or not len(self.key):
            return self._blocks_of_shared_keys()
        return self._blocks_of_chosen_keys(self.group.queries.take(self.call.key_indices))

    def _blocks_of_shared_keys(self) -> Iterator[tuple[slice, SharedKeys]]:
        seq_q, seq_k = self.q.shape[-2], self.k.shape[-2]
        for first in range(0, seq_q, BLOCK_ROWS):
            end = min(first + BLOCK_ROWS, seq_q)
            lo = min(max(first + self.group.min_shift - self.call.window_left, 0), seq_k)
            hi = min(max(end + self.group.max_shift + self.call.window_right, lo), seq_k)
            rows = slice(first, end)
            # Off the CPU, to read the ranges would wait for the device.
            ranged = self.call.key_range is not None and self.q.is_cpu
            keys = self._keys_seen(rows) if ranged else slice(lo, hi)
            kept = sparsity.kept_keys(self.call, self.group, rows, self.key[keys])
            selection = keys if len(kept) == keys.stop - keys.start else kept
            yield rows, SharedKeys(kept, self._outside(rows, kept), selection)

    def _blocks_of_chosen_keys(self, indices: Tensor) -> Iterator[tuple[slice, ChosenKeys]]:
        batch, seq_q, _, count = indices.shape
        of_row = batch * self.kv_heads * count * max(self.k.shape[-1], self.v.shape[-1])
        at_once = min(max(_GATHERED_AT_ONCE // of_row, 1), BLOCK_ROWS)
        for first in range(0, seq_q, at_once):
            rows = slice(first, min(first + at_once, seq_q))
            numbers = indices[:, rows].transpose(1, 2)[:, :, None].long()
            hidden = self._outside(rows, numbers)
            yield rows, ChosenKeys(numbers.masked_fill(hidden, 0), hidden)

    def _outside(self, rows: slice, keys: Tensor) -> Tensor:
        return (keys < self.lo[..., rows, :]) | (keys >= self.hi[..., rows, :])

    def _keys_seen(self, rows: slice) -> slice:
        lo, hi = self.lo[..., rows, :], self.hi[..., rows, :]
        sees = lo < hi
        return slice(int(lo[sees].min()), int(hi[sees].max())) if sees.any() else slice(0, 0)

    def _softmax(self, rows: slice, keys: SharedKeys | ChosenKeys) -> _Softmax:
        scores = keys.dot(self.q[..., rows, :], self.k).mul_(self.scale)
        tanh = None
        if self.call.softcap:
            tanh = scores.div_(self.call.softcap).tanh_()
            scores = tanh * self.call.softcap
        key, hidden = keys.numbers, keys.hidden
        if self.call.mask_cells is not None:
            hidden = hidden | ~sparsity.visible(self.call, self.group, rows, key)
        modifiers = None
        if is_modified(self.call):
            modifiers = BlockModifiers(self.call, self.group, rows, key)
            hidden = modifiers.add_to(scores, hidden)
        scores.masked_fill_(hidden, -math.inf)

        peak = self.sinks.expand(*scores.shape[:-1], 1)
        if scores.shape[-1]:
            peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        peak = peak.masked_fill(peak == -math.inf, 0)
        weights, sink_weights = scores.sub_(peak).exp_(), (self.sinks - peak).exp()
        total = weights.sum(-1, keepdim=True) + sink_weights
        lse = peak + total.log()
        total.masked_fill_(total == 0, 1)
        return _Softmax(weights.div_(total), sink_weights / total, lse, hidden, tanh, modifiers)


def _join_heads(x: Tensor) -> Tensor:
    return x.flatten(1, 2).transpose(1, 2)
