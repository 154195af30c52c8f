"""`BlockMask`, and building one from a rule, a FlexAttention mask or a boolean tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import flex_attention

from fa_core.api import mask_sources
from fa_core.api.mask_sources import MaskSource, Sizes
from fa_core.backend import cells
from fa_core.backend.cells import CELL, EMPTY, FIRST_MIXED, FULL, cell_count
from fa_core.backend.sequences import is_capturing

_CELLS_AT_ONCE = 1 << 14  # an int64 for each of their scores takes 512 MB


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
        return assemble(self.cells.to(device), self.bits.to(device), *self.shape[2:])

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
torch.serialization.add_safe_globals([BlockMask])  # an exported program holds its example inputs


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

    Under `torch.compile` or in a CUDA graph it does not wait, and the mask then takes a bit for
    every score, where it otherwise takes them only for the mixed cells.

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
    can_count = not (torch.compiler.is_compiling() or numbers.is_meta or is_capturing(numbers))
    places, bits = (_place_mixed_cells if can_count else _place_every_cell)(given, grid, numbers)
    return assemble(places.view(grid), bits, *given.shape[2:])


def assemble(places: Tensor, bits: Tensor, seq_q: int, seq_k: int) -> BlockMask:
    """From the two tensors that `backend.cells` describes."""
    if not torch.compiler.is_compiling():  # so that another mask needs no new trace
        torch._dynamo.maybe_mark_dynamic(bits, 0)
    return BlockMask(places, bits, places.new_empty((seq_q, seq_k, 0)))


def _place_mixed_cells(source: MaskSource, grid: Sizes, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """Of a large mask it evaluates them twice, to keep the bits of no other cell."""
    if len(numbers) <= _CELLS_AT_ONCE:
        places, bits = _place_every_cell(source, grid, numbers)
    else:
        squares = (_evaluate(source, grid, x).flatten(1) for x in numbers.split(_CELLS_AT_ONCE))
        places = torch.cat([_places(x.any(1), x.all(1), FIRST_MIXED) for x in squares])
        bits = None
    mixed = (places >= FIRST_MIXED).nonzero()[:, 0]
    places[mixed] = numbers[: len(mixed)].int() + FIRST_MIXED
    if bits is None:
        return places, _bits(source, grid, mixed)
    return places, torch.cat((bits[:FIRST_MIXED], bits[FIRST_MIXED:][mixed]))


def _place_every_cell(source: MaskSource, grid: Sizes, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """For a graph, which cannot count the mixed ones."""
    bits = _bits(source, grid, numbers)
    words = bits[FIRST_MIXED:].flatten(1)
    return _places((words != 0).any(1), (words == -1).all(1), numbers + FIRST_MIXED), bits


def _places(some: Tensor, every: Tensor, if_mixed: Tensor | int) -> Tensor:
    return torch.where(every, FULL, torch.where(some, if_mixed, EMPTY)).int()


def _bits(source: MaskSource, grid: Sizes, numbers: Tensor) -> Tensor:
    """Those of an empty and a full cell, and then of these cells."""
    bits = numbers.new_empty((FIRST_MIXED + numbers.shape[0], 2, CELL), dtype=torch.int32)
    bits[EMPTY].fill_(0)
    bits[FULL].fill_(-1)
    if torch.compiler.is_compiling():  # the compiler fuses the rule into the packing
        bits[FIRST_MIXED:] = cells.pack(_evaluate(source, grid, numbers))
    else:
        for first in range(0, len(numbers), _CELLS_AT_ONCE):
            part = slice(first, first + _CELLS_AT_ONCE)
            bits[FIRST_MIXED:][part] = cells.pack(_evaluate(source, grid, numbers[part]))
    return bits


def _evaluate(source: MaskSource, grid: Sizes, numbers: Tensor) -> Tensor:
    """`(cells, CELL, CELL)`. The last row and key stand in for those after them."""
    if numbers.shape[0] == 0:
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
