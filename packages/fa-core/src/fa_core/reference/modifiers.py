"""Bias, ALiBi and dropout for a block of the reference's scores."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_core.backend import MASKING_BIAS, Call, dropout
from fa_core.reference.groups import SequenceGroup


class BlockModifiers:
    """Its indices broadcast against scores of shape `(batch, kv_heads, group, rows, keys)`."""

    def __init__(self, call: Call, group: SequenceGroup, rows: slice, keys: Tensor) -> None:
        self.call, device = call, call.q.device
        self.token = group.queries.take(_numbered(call.q))[:, None, None, rows, None]
        self.head = torch.arange(call.q.shape[-2], device=device).view(call.k.shape[-2], -1, 1, 1)
        self.key = keys
        row = torch.arange(rows.start, rows.stop, device=device)
        self.position = (row + group.seq_k - group.seq_q)[:, None, None, :, None]
        # A packed tensor is one entry of a batch.
        entry, row = self.token // call.q.shape[-3], self.token % call.q.shape[-3]
        first_key = group.keys.take(_numbered(call.k))[:, :1].sum(1).view(-1, 1, 1, 1, 1)
        column = (first_key + keys) % call.k.shape[-3]
        self.place = (entry, self.head, row, column)

    def add_to(self, scores: Tensor, hidden: Tensor) -> Tensor:
        """Change the scores in place. Return the mask, with what the bias hides too."""
        bias, slopes = self.call.bias, self.call.alibi_slopes
        if slopes is not None:
            entry, head, row, _ = self.place
            scores -= slopes[entry, row, head] * (self.position - self.key).abs()
        if bias is None:
            return hidden
        terms = bias[self._within(bias)]
        if terms.dtype == torch.bool:
            return hidden | ~terms
        scores += terms
        return hidden | (terms.to(scores.dtype) < MASKING_BIAS)

    def add_gradient(self, dbias: Tensor, dscores: Tensor) -> None:
        dbias.index_put_(self._within(dbias), dscores, accumulate=True)

    def drop(self, weights: Tensor) -> Tensor:
        seed, probability = self.call.dropout_seed, self.call.dropout_p
        if seed is None:
            return weights
        row = dropout.row_bits(seed.long(), self.token, self.head, _wrap)
        kept = dropout.weight_bits(row, self.key, _wrap) >= dropout.threshold(probability)
        return torch.where(kept, weights / (1 - probability), 0)

    def _within(self, bias: Tensor) -> tuple[Tensor, ...]:
        return tuple(index % size for index, size in zip(self.place, bias.shape, strict=True))


def _numbered(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.shape[:-2].numel(), device=tensor.device).view(tensor.shape[:-2])


def _wrap(x: Tensor) -> Tensor:
    return x & 0xFFFFFFFF
