"""The format of a block mask: squares of `CELL` rows and keys, each empty, full or mixed.

`Call.mask_cells` gives each cell's place in `Call.mask_bits`, int32 `(places, 2, CELL)`. Row `i` of
a cell sees its key `j` if bit `j % 32` of `[place, j // 32, i]` is set. Bits past the last row or
key mean nothing. The first two places are those of every empty and every full cell.

A mask that has fewer places than cells says by their number whether it `is_scattered`. That number
varies anyway, so another mask needs no new trace.
"""

import torch
from torch import Tensor

__all__ = ["CELL", "EMPTY", "FIRST_MIXED", "FULL", "cell_count", "is_scattered", "pack", "unpack"]

CELL = 64
EMPTY, FULL, FIRST_MIXED = range(3)


def cell_count(length: int) -> int:
    return (length + CELL - 1) // CELL


def is_scattered(cells: Tensor, bits: Tensor) -> bool:
    """A hint: its nearby rows see different keys, so that tall tiles would be mostly empty."""
    return bits.shape[0] < cells.numel() and bits.shape[0] % 2 == 1


def pack(visible: Tensor) -> Tensor:
    """The bits of boolean `(..., CELL, CELL)`."""
    words = visible.unflatten(-1, (2, 32)).int() << _bit_numbers(visible)
    return words.sum(-1, dtype=torch.int32).mT


def unpack(cells: Tensor, bits: Tensor) -> Tensor:
    """A grid of cells as booleans, with `CELL` times as many rows and columns."""
    words = bits[cells].movedim(-1, -3)  # rows of cells, rows in a cell, columns, halves
    return (words[..., None] >> _bit_numbers(bits) & 1).bool().flatten(-3).flatten(-3, -2)


def _bit_numbers(like: Tensor) -> Tensor:
    return torch.arange(32, dtype=torch.int32, device=like.device)
