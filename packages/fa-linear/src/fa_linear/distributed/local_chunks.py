"""How sequences lie across chunks, and the exchange that carries their states between them.

Every rank must meet the same collectives in the backward, so all ranks build the same graph: where
they differ, they mask and do not branch. Masks select and never multiply, so that NaN stays within
its sequence.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fa_core.backend import collectives
from fa_core.backend.sequences import boundaries
from fa_core.backend.sharding import Chunk, Layout


def only(mask: Tensor, x: Tensor) -> Tensor:
    """`x`, with zeros wherever `mask`, which spans its first axis, is false."""
    return torch.where(mask[(..., *[None] * (x.ndim - 1))], x, 0)


def delayed(x: Tensor, distance: int = 1) -> Tensor:
    """Each entry of the first axis moved later, with zeros before the first."""
    return torch.cat([torch.zeros_like(x[:distance]), x[:-distance]])


class LocalChunk(NamedTuple):
    """One of this rank's chunks. A dense batch counts as one sequence, whose masks broadcast."""

    chunk: Chunk
    bounds: Tensor  # of the sequences, counted from the chunk's start and not clamped
    packed: bool

    @property
    def entering(self) -> Tensor:
        """For each sequence, whether it has tokens both before the chunk and in it."""
        return (self.bounds[:-1] < 0) & (self.bounds[1:] > 0)

    @property
    def ending(self) -> Tensor:
        """For each sequence, whether this is the one chunk that knows its final state."""
        ends = self.bounds[1:]
        return (ends <= self.chunk.length) & ((ends > 0) | (self.chunk.number == 0))

    def tokens(self, x: Tensor) -> Tensor:
        return x.narrow(1, self.chunk.offset, self.chunk.length)

    def cu_seqlens(self, skipped: int = 0) -> Tensor | None:
        """For a call on the chunk's tokens, less the first few."""
        if not self.packed:
            return None
        return self.bounds.clamp(skipped, self.chunk.length) - skipped

    def fresh(self, initial_state: Tensor | None) -> Tensor | None:
        """The initial states, with zeros for sequences that began before the chunk."""
        return None if initial_state is None else only(self.bounds[:-1] >= 0, initial_state)

    def leaving(self, states: Tensor) -> Tensor:
        """Of the states at the chunk's end, those that the next chunk goes on from, or zeros."""
        length = self.chunk.length
        mask = (self.bounds[:-1] < length) & (self.bounds[1:] > length)
        if not self.packed:
            return only(mask, states)
        if states.shape[0] == 0:
            return states.sum(0, keepdim=True)
        return only(mask.any(0, keepdim=True), states.index_select(0, mask.int().argmax()[None]))


class LocalChunks:
    """This rank's chunks of the tensor `like`, whose tokens are on axis 1."""

    def __init__(self, layout: Layout, like: Tensor, cu_seqlens: Tensor | None) -> None:
        _, rank, size = layout.group
        if cu_seqlens is None:
            bounds = torch.arange(2, device=like.device) * (like.shape[1] * size)
        else:
            bounds = boundaries(cu_seqlens, like.shape[1] * size)
        chunks = layout.chunks(rank, like.shape[1])
        self.layout, self.bounds = layout, bounds
        self.own = [
            LocalChunk(chunk, bounds - chunk.start, cu_seqlens is not None) for chunk in chunks
        ]

    def carry(
        self, summaries: list[Tensor], scan: Callable[[Tensor, Tensor], Tensor]
    ) -> list[Tensor]:
        """The state that enters each local chunk, given what each does to a state.

        A summary is `(batch, heads or channels, ...)`. Those two axes are dealt out to the ranks,
        so what a rank sends does not grow with their number. For its part of them, a rank calls
        `scan(summaries of all chunks, whether one sequence spans each)` for the states that leave.
        """
        batch, width = summaries[0].shape[:2]
        units = torch.stack(summaries).flatten(1, 2)
        size = self.layout.group.size
        padding = (batch * width + size - 1) // size * size - batch * width
        units = functional.pad(units, [0, 0] * (units.ndim - 2) + [0, padding])
        leaving = scan(self.layout.to_heads(units.unsqueeze(0)).squeeze(0), self._spanned())
        entering = self.layout.to_shards(delayed(leaving).unsqueeze(0)).squeeze(0)
        return list(entering[:, : batch * width].unflatten(1, (batch, width)).unbind(0))

    def final_state(self, states: list[Tensor]) -> Tensor:
        """Each sequence's final state, on every rank, given those at each local chunk's end."""
        ended = [only(local.ending, x) for local, x in zip(self.own, states, strict=True)]
        return collectives.all_reduce(sum(ended[1:], ended[0]), self.layout.group)

    def _spanned(self) -> Tensor:
        """For each chunk, whether one sequence both enters and leaves it."""
        count = self.layout.group.size * self.layout.chunks_per_rank
        length = self.own[0].chunk.length
        start = torch.arange(count, device=self.bounds.device)[:, None] * length
        return ((self.bounds[:-1] < start) & (self.bounds[1:] > start + length)).any(1)


def joined(outputs: list[Tensor]) -> Tensor:
    """The local chunks' outputs as one shard."""
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0].contiguous()
