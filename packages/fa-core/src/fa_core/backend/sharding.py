"""Which tokens each rank holds, and moving tensors between shards and whole sequences.

A sequence is cut into chunks of one length. With `contiguous`, rank `r` holds chunk `r`. With
`zigzag` there are twice as many, and it holds chunk `r` and then the `r`th from the end.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fa_core.backend import collectives
from fa_core.backend.collectives import Group

__all__ = ["Chunk", "Layout", "named"]


class Chunk(NamedTuple):
    number: int  # among all ranks' chunks, in the order of the sequence
    start: int  # in the whole sequence
    offset: int  # in its shard
    length: int

    @property
    def stop(self) -> int:
        return self.start + self.length


class Layout(NamedTuple):
    group: Group
    zigzag: bool

    @property
    def chunks_per_rank(self) -> int:
        return 2 if self.zigzag else 1

    def chunks(self, rank: int, shard_length: int) -> list[Chunk]:
        length = shard_length // self.chunks_per_rank
        numbers = [rank, 2 * self.group.size - 1 - rank] if self.zigzag else [rank]
        return [Chunk(n, n * length, i * length, length) for i, n in enumerate(numbers)]

    def check_shard(self, name: str, length: int) -> None:
        if self.zigzag and length % 2 != 0:
            raise ValueError(
                f'with layout="zigzag" a shard is two chunks of one length, so {name} must have '
                f"an even number of tokens, got {length}"
            )

    def gather(self, shard: Tensor, dim: int) -> Tensor:
        """The whole sequence, on every rank."""
        return self._join(collectives.all_gather(shard, self.group), dim)

    def to_heads(self, shard: Tensor) -> Tensor:
        """From `(batch, shard, heads, ...)` to the whole sequence of this rank's heads."""
        size = self.group.size
        parts = shard.unflatten(2, (size, shard.shape[2] // size)).movedim(2, 0)
        return self._join(collectives.all_to_all(parts, self.group), 1)

    def to_shards(self, whole: Tensor) -> Tensor:
        """The inverse of `to_heads`."""
        parts = collectives.all_to_all(self._split(whole, 1), self.group)
        return parts.movedim(0, 2).flatten(2, 3)

    def _join(self, shards: Tensor, dim: int) -> Tensor:
        chunks = shards.movedim(0, dim)
        if self.zigzag:
            early, late = chunks.unflatten(dim + 1, (2, chunks.shape[dim + 1] // 2)).unbind(dim + 1)
            chunks = torch.cat([early, late.flip(dim)], dim)
        return chunks.flatten(dim, dim + 1)

    def _split(self, whole: Tensor, dim: int) -> Tensor:
        size, count = self.group.size, self.group.size * self.chunks_per_rank
        shards = whole.unflatten(dim, (count, whole.shape[dim] // count))
        if self.zigzag:
            early, late = shards.split(size, dim)
            shards = torch.cat([early, late.flip(dim)], dim + 1)
        return shards.movedim(dim, 0)


def named(layout: object, group: Group) -> Layout:
    if layout not in ("contiguous", "zigzag"):
        raise ValueError(f'layout must be "contiguous" or "zigzag", got {layout!r}')
    return Layout(group, layout == "zigzag")
