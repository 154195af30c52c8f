"""`BlockMask`, and building one from a rule, a FlexAttention mask or a boolean tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention

from fa_core.api import mask_sources
from fa_core.api.mask_sources import MaskSource
from fa_core.backend import cells
from fa_core.backend.cells import CELL, EMPTY, FIRST_MIXED, FULL, cell_count

_CELLS_AT_ONCE = 1 << 13  # an int64 for each of their scores takes 256 MB


@dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """Which keys each query sees, for `attention(mask=...)`. `block_mask` builds one.

    It is a pytree of tensors. What they hold is not public.
    """

    cells: Tensor
    bits: Tensor
    extent: Tensor  # empty: its shape has the lengths, which a compiled function may then vary

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """`(batch, heads, seq_q, seq_k)`, with 1 where all entries or heads share the mask."""
        return self.cells.shape[0], self.cells.shape[1], self.extent.shape[0], self.extent.shape[1]

    @property
    def device(self) -> torch.device:
        return self.cells.device

    def to(self, device: torch.device | str | int) -> BlockMask:
        return _assembled(self.cells.to(device), self.bits.to(device), *self.shape[2:])

    def to_dense(self) -> Tensor:
        """A boolean tensor of this shape."""
        return cells.unpack(self.cells, self.bits)[..., : self.shape[2], : self.shape[3]]

    def __repr__(self) -> str:
        head = f"BlockMask(shape={self.shape}, device={self.device}"
        if type(self.cells) is not Tensor or self.cells.is_meta or not self.cells.numel():
            return f"{head})"
        kept, mixed = ((self.cells >= x).float().mean().item() for x in (FULL, FIRST_MIXED))
        return f"{head}, density={kept:.1%} of its {CELL}x{CELL} cells, {mixed:.1%} mixed)"


torch.export.register_dataclass(BlockMask, serialized_type_name="fa_core.BlockMask")


def block_mask(
    source: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | flex_attention.BlockMask | Tensor,
    batch: int | None = None,
    heads: int | None = None,
    seq_q: int | None = None,
    seq_k: int | None = None,
    *,
    device: torch.device | str | int | None = None,
) -> BlockMask:
    """Build a mask for `attention(mask=...)`. This waits for the device once.

    Args:
        source: A rule `(b, h, i, j) -> bool` on integer scalar tensors, as FlexAttention's
            `mask_mod`; a FlexAttention `BlockMask`; or a boolean tensor, `(seq_q, seq_k)` to
            `(batch, heads, seq_q, seq_k)`. Query `i` sees key `j` where it is True.
        batch: None if all entries have the same mask, or for as many as the source has.
        heads: The same for the query heads.
        seq_q: The number of queries, which a rule needs.
        seq_k: The number of keys, likewise.
        device: By default the source's. A rule's is the current GPU if there is one.
    """
    given = mask_sources.of(source, (batch, heads, seq_q, seq_k), device)
    grid = (*given.shape[:2], *map(cell_count, given.shape[2:]))
    numbers = torch.arange(math.prod(grid), device=given.device)
    if torch.compiler.is_compiling():  # nothing can be counted, so every cell gets a place
        visible = _evaluate(given, grid, numbers)
        kinds, mixed, parts = _kinds(visible), numbers, [cells.pack(visible)]
    else:
        kinds = torch.cat(
            [_kinds(_evaluate(given, grid, x)) for x in numbers.split(_CELLS_AT_ONCE)]
        )
        mixed = (kinds == FIRST_MIXED).nonzero()[:, 0]
        parts = (cells.pack(_evaluate(given, grid, x)) for x in mixed.split(_CELLS_AT_ONCE))
    bits = kinds.new_empty((FIRST_MIXED + len(mixed), 2, CELL))
    bits[EMPTY], bits[FULL], end = 0, -1, FIRST_MIXED
    for part in parts:
        bits[end : end + len(part)] = part
        end += len(part)
    places = kinds.index_put((mixed,), numbers[: len(mixed)].int() + FIRST_MIXED)
    places = torch.where(kinds == FIRST_MIXED, places, kinds)
    return _assembled(places.view(grid), bits, *given.shape[2:])


def _evaluate(source: MaskSource, grid: tuple[int, ...], numbers: Tensor) -> Tensor:
    """`(cells, CELL, CELL)`. The last row and key stand in for those after them."""
    if not len(numbers):
        return numbers.new_empty((0, CELL, CELL), dtype=torch.bool)
    within, index = torch.arange(CELL, device=numbers.device), []
    for size in grid[::-1]:
        index.append(numbers % size)
        numbers = numbers // size
    column, row, head, batch = index
    rows, keys = (
        (CELL * line[:, None] + within).clamp(max=length - 1)
        for line, length in zip((row, column), source.shape[2:], strict=True)
    )
    return source.evaluate(batch, head, rows, keys)


def _kinds(visible: Tensor) -> Tensor:
    """`EMPTY`, `FULL` or `FIRST_MIXED`."""
    some, every = visible.flatten(1).any(1), visible.flatten(1).all(1)
    return torch.where(every, FULL, torch.where(some, FIRST_MIXED, EMPTY)).int()


def _assembled(places: Tensor, bits: Tensor, seq_q: Any, seq_k: Any) -> BlockMask:
    if not torch.compiler.is_compiling():  # so that another mask needs no new trace
        torch._dynamo.maybe_mark_dynamic(bits, 0)
    return BlockMask(places, bits, places.new_empty((seq_q, seq_k, 0)))
