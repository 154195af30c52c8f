"""Cutting a call into groups of sequences, each of which is computed as one dense batch.

Packed sequences of like length are padded with zeros into a batch. So many short ones cost few
operations, and no product ever mixes two sequences.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fa_core.backend import Call, sequences

BLOCK_ROWS = 128

# A group takes more sequences only while a block of its scores stays within this many elements.
_SCORE_BUDGET = 1 << 22


class DenseRows:
    """A slice of the batch."""

    def __init__(self, batch: slice) -> None:
        self._batch = batch

    def take(self, source: Tensor) -> Tensor:
        return source[self._batch]

    def put(self, target: Tensor, values: Tensor) -> None:
        target[self._batch] = values


class PackedRows:
    """Some sequences of a packed tensor, seen as `(sequences, longest, ...)`."""

    def __init__(self, starts: Tensor, lengths: Tensor, device: torch.device) -> None:
        self._shape = (len(lengths), int(lengths.max()))
        sequence, position = (torch.arange(self._shape[1]) < lengths[:, None]).nonzero().unbind(1)
        self._packed = (starts[sequence] + position).to(device)
        self._padded = (sequence.to(device), position.to(device))

    def take(self, source: Tensor) -> Tensor:
        padded = source.new_zeros((*self._shape, *source.shape[1:]))
        padded[self._padded] = source[self._packed]
        return padded

    def put(self, target: Tensor, values: Tensor) -> None:
        target[self._packed] = values[self._padded].to(target.dtype)


class SequenceGroup(NamedTuple):
    queries: DenseRows | PackedRows
    keys: DenseRows | PackedRows
    seq_q: Tensor  # (sequences, 1): the lengths before padding
    seq_k: Tensor
    min_shift: int  # bounds on seq_k - seq_q, known on the host
    max_shift: int


def groups(call: Call) -> Iterator[SequenceGroup]:
    if call.cu_seqlens_q is None or call.cu_seqlens_k is None:
        return _dense_groups(call)
    return _packed_groups(call, call.cu_seqlens_q, call.cu_seqlens_k)


def _sequences_per_group(heads: int, seq_q: int, seq_k: int) -> int:
    return max(1, _SCORE_BUDGET // (heads * min(seq_q, BLOCK_ROWS) * max(seq_k, 1)))


def _dense_groups(call: Call) -> Iterator[SequenceGroup]:
    batch, seq_q, heads, _ = call.q.shape
    seq_k = call.k.shape[1]
    size = _sequences_per_group(heads, seq_q, seq_k)
    for first in range(0, batch, size):
        rows = DenseRows(slice(first, first + size))
        ones = call.q.new_ones((min(size, batch - first), 1), dtype=torch.int64)
        yield SequenceGroup(rows, rows, ones * seq_q, ones * seq_k, seq_k - seq_q, seq_k - seq_q)


def _packed_groups(
    call: Call, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor
) -> Iterator[SequenceGroup]:
    if sequences.is_capturing(call.q):
        raise RuntimeError(
            "the reference backend reads cu_seqlens on the host, "
            "so a CUDA graph cannot capture its packed calls"
        )
    device = call.q.device
    bounds_q = sequences.boundaries(cu_seqlens_q.cpu(), call.q.shape[0])
    bounds_k = sequences.boundaries(cu_seqlens_k.cpu(), call.k.shape[0])
    lengths_q, lengths_k = bounds_q.diff(), bounds_k.diff()
    for members in _similar_sequences(lengths_q, lengths_k):
        longest_q, longest_k = int(lengths_q[members].max()), int(lengths_k[members].max())
        for chosen in members.split(_sequences_per_group(call.q.shape[1], longest_q, longest_k)):
            seq_q, seq_k = lengths_q[chosen], lengths_k[chosen]
            yield SequenceGroup(
                queries=PackedRows(bounds_q[chosen], seq_q, device),
                keys=PackedRows(bounds_k[chosen], seq_k, device),
                seq_q=seq_q[:, None].to(device),
                seq_k=seq_k[:, None].to(device),
                min_shift=int((seq_k - seq_q).min()),
                max_shift=int((seq_k - seq_q).max()),
            )


def _similar_sequences(lengths_q: Tensor, lengths_k: Tensor) -> Iterator[Tensor]:
    """Indices of the sequences that have queries, in sets whose lengths are within a factor 2."""
    bits_q, bits_k = (torch.frexp(x.double()).exponent for x in (lengths_q, lengths_k))
    size_class = bits_q * 64 + bits_k
    for value in size_class[lengths_q > 0].unique():
        yield (size_class == value).nonzero()[:, 0]
