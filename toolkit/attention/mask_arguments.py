"""What the host does for a block mask: it makes one of a boolean bias, and sizes the lists."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fa_core.backend import Call, Kernel
from fa_core.backend.cells import CELL, FIRST_MIXED, cell_count

from .arguments import with_whole_rows
from .list_layout import ENTRY_FLAGS, ListLayout
from .variants import TileShape


@dataclass(frozen=True)
class BiasPackingVariant:
    @property
    def name(self) -> str:
        return "pack-bias"

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from .bias_packing import program

        return program()


def with_packed_bias(call: Call, arch: str) -> Call:
    """The call with a block mask in place of its boolean bias."""
    assert call.bias is not None
    bias = with_whole_rows(call.bias, call.k.shape[1])
    shape = (*bias.shape[:2], *map(cell_count, bias.shape[2:]))
    cells = bias.new_empty(shape, dtype=torch.int32)
    bits = cells.new_empty((FIRST_MIXED + cells.numel(), 2, CELL))
    Kernel(BiasPackingVariant(), arch).launcher()(bias.view(torch.uint8), cells, bits)
    return call._replace(bias=None, mask_cells=cells, mask_bits=bits)


def mask_tensors(call: Call) -> tuple[Tensor | None, ...]:
    return () if call.mask_cells is None else (call.mask_cells, call.mask_bits)


def forward_lists_size(call: Call, tile: TileShape) -> int:
    rows, keys = _tile_counts(call, tile)
    return _size(call, call.q.shape[2], rows, keys, 4)


def backward_lists_size(call: Call, tile: TileShape, head_splits: int, is_ordered: bool) -> int:
    rows, keys = _tile_counts(call, tile)
    return _size(call, head_splits, keys, rows, 8 if is_ordered else 4)


def _size(call: Call, heads: int, tiles: int, steps: int, entry_bytes: int) -> int:
    """As `TileLists.of` lays them out."""
    assert call.mask_cells is not None
    batch, (mask_batch, mask_heads) = call.q.shape[0], call.mask_cells.shape[:2]
    shared = (mask_batch if call.key_range is None else batch, min(mask_heads, heads))
    capacity = steps * max(mask_heads // heads, 1)
    if capacity >= 1 << 32 - ENTRY_FLAGS:
        raise ValueError(
            f"the sequences are too long for a block mask: one tile would meet {capacity:,} "
            f"others, and must meet fewer than {1 << 32 - ENTRY_FLAGS:,}"
        )
    return int(ListLayout(batch, heads, tiles, *shared, capacity, entry_bytes).size)


def _tile_counts(call: Call, tile: TileShape) -> tuple[int, int]:
    return -(-call.q.shape[1] // tile.rows), -(-call.k.shape[1] // tile.keys)
