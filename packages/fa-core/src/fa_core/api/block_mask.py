"""`BlockMask`, and building one from a rule, a FlexAttention mask or a boolean tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import flex_attention

from fa_core.api import mask_sources
from fa_core.api.mask_sources import Box, MaskSource, Sizes
from fa_core.backend import cells
from fa_core.backend.cells import CELL, EMPTY, FIRST_MIXED, FULL, cell_count
from fa_core.backend.sequences import is_capturing

# A rule may take an int64 for each score of a piece: 512 MB, or a 32nd of a GPU's memory.
_CELLS_AT_ONCE = 1 << 14
_GPU_BYTES_FOR_CELL = 32 * 8 * CELL * CELL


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
    """Build a mask for `attention(mask=...)`. This waits for the device.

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
    ends = torch.arange(0, -FIRST_MIXED, -1, dtype=torch.int32, device=given.device)
    uniform = ends[:, None, None].expand(-1, 2, CELL)  # the bits of an empty and of a full cell
    can_count = not (torch.compiler.is_compiling() or ends.is_meta or is_capturing(ends))
    places, bits, pieces = [ends[:0]], [uniform], _pieces(given, grid)
    if not pieces:
        return assemble(ends[:0].view(grid), uniform.contiguous(), *given.shape[2:])
    for number, box in enumerate(pieces, 1):
        own = _bits(given.evaluate(box))
        some, every = (own != 0).flatten(1).any(1), (own == -1).flatten(1).all(1)
        is_stored = some & ~every if can_count else torch.ones_like(some)
        if_mixed = is_stored.cumsum(0) + (sum(x.shape[0] for x in bits) - 1)
        places.append(torch.where(every, FULL, torch.where(some, if_mixed, EMPTY)).int())
        if number == len(pieces):  # queued before the last wait, so that the rule's time hides it
            all_places = torch.cat(places).view(grid)
            is_scattered = can_count and _is_scattered(all_places)
        bits.append(own[is_stored] if can_count else own)
    if can_count and sum(map(len, bits)) % 2 != bool(is_scattered):
        bits.append(uniform[:1])  # as `cells.is_scattered` reads it
    return assemble(all_places, torch.cat(bits).contiguous(), *given.shape[2:])


def assemble(places: Tensor, bits: Tensor, seq_q: int, seq_k: int) -> BlockMask:
    """From the two tensors that `backend.cells` describes."""
    if not torch.compiler.is_compiling():  # so that another mask needs no new trace
        torch._dynamo.maybe_mark_dynamic(bits, 0)
    return BlockMask(places, bits, places.new_empty((seq_q, seq_k, 0)))


def _pieces(source: MaskSource, grid: Sizes) -> list[Box]:
    """Runs of whole rows of cells, in order."""
    if math.prod(grid) == 0:
        return []
    if torch.compiler.is_compiling():  # the compiler fuses the rule into the packing
        return [Box((0, 0, 0, 0), (*grid[:2], CELL * grid[2], CELL * grid[3]), source.shape)]
    most, units = _cells_at_once(source.device), (1, 1, CELL, CELL)
    steps = [max(most // math.prod(grid[axis + 1 :]), 1) for axis in range(3)] + [grid[3]]
    spans = (
        [(unit * first, unit * min(step, size - first)) for first in range(0, size, step)]
        for size, step, unit in zip(grid, steps, units, strict=True)
    )
    corners = (zip(*span, strict=True) for span in itertools.product(*spans))
    return [Box(starts, sizes, source.shape) for starts, sizes in corners]


def _bits(visible: Tensor) -> Tensor:
    """Of a piece's cells, in order."""
    if torch.compiler.is_compiling():
        squares = visible.unflatten(3, (-1, CELL)).unflatten(2, (-1, CELL)).transpose(3, 4)
        return cells.pack(squares).flatten(0, 3)
    # Unfused, that would take four bytes a score. A product gathers eight booleans in its top byte.
    gathered = visible.contiguous().view(torch.int64) * 0x0102040810204080
    words = gathered.view(torch.uint8)[..., 7::8].contiguous().view(torch.int32)
    return words.view(-1, CELL, words.shape[3] // 2, 2).movedim(1, 3).flatten(0, 1)


def _cells_at_once(device: torch.device) -> int:
    if device.type != "cuda":
        return _CELLS_AT_ONCE
    return int(torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_FOR_CELL)


def _is_scattered(places: Tensor) -> Tensor:
    """Whether rows of cells that are two apart share less than two thirds of those they keep."""
    upper, lower = places[..., :-2, :] != EMPTY, places[..., 2:, :] != EMPTY
    return 3 * (upper & lower).sum() < upper.sum() + lower.sum()
