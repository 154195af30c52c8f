"""How the host sizes a backward: its scratch memory, its head splits, and its slices of a batch."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fa_core.backend import Call

from ..primitives.sequence_table import Padding
from ..primitives.sizes import multiprocessors
from .arguments import KernelModifiers, sequence_count, table_sequences
from .variants import TiledBackwardVariant
from .workspace import QueryGradientSums

_BUSY_WAVES = 2  # of key tiles, below which the backward splits a GQA group among blocks
_MAX_PADDING_BYTES = 128 << 20


class BackwardSlice(NamedTuple):
    """The sequences that one launch of the backward serves."""

    call: Call
    modifiers: KernelModifiers | tuple[()]
    by_row: tuple[torch.Tensor | None, ...]
    padding: Padding = Padding(1, 1)

    def divided(self, most: int) -> list[BackwardSlice]:
        count = sequence_count(self.call)
        if count <= most:
            return [self]
        take = self._of_batch if self.call.cu_seqlens_q is None else self._of_packing
        return [take(first, min(first + most, count)) for first in range(0, count, most)]

    def _of_batch(self, first: int, end: int) -> BackwardSlice:
        def cut(tensor: torch.Tensor | None) -> Any:
            return None if tensor is None else tensor[first:end]

        call, names = self.call, ["q", "k", "v", "key_range"]
        if call.mask_cells is not None and len(call.mask_cells) > 1:
            names.append("mask_cells")
        call = call._replace(**{name: cut(getattr(call, name)) for name in names})
        modifiers = self.modifiers and self.modifiers.of_batch(slice(first, end), call.q.shape[1])
        return BackwardSlice(call, modifiers, tuple(map(cut, self.by_row)))

    def _of_packing(self, first: int, end: int) -> BackwardSlice:
        whole = {name: getattr(self.call, name) for name in ("cu_seqlens_q", "cu_seqlens_k")}
        call = self.call._replace(**{name: x[first : end + 1] for name, x in whole.items()})
        is_last = end + 1 == len(whole["cu_seqlens_q"])
        return self._replace(call=call, padding=Padding(int(first == 0), int(is_last)))


def max_sequences(call: Call, variant: TiledBackwardVariant) -> int:
    """For one launch of the backward, whose scratch memory pads every sequence."""
    sums = QueryGradientSums(variant.features.head_dim).size(1, 0, 1) if variant.sums_dq else 0
    return max(_MAX_PADDING_BYTES // (call.q.shape[-2] * (variant.record.size + sums)), 1)


def workspace_sizes(call: Call, variant: TiledBackwardVariant) -> tuple[int, int, int]:
    """The bytes of the row records and of the dQ sums, and a bound on the number of query tiles."""
    heads, tiles = call.q.shape[-2], _most_tiles(call, call.q, variant.rows)
    sums = QueryGradientSums(variant.features.head_dim)
    records_size = variant.record.offset(0, tiles, heads)
    sums_size = sums.size(heads, call.q.shape[:-2].numel(), table_sequences(call))
    if not variant.sums_dq:  # the rows' out . dout take their place
        sums_size = 4 * call.q.shape[:-1].numel()
    return records_size, sums_size, tiles


def head_split_count(call: Call, keys: int) -> int:
    """Among how many blocks to divide the query heads of one key tile, to fill the GPU."""
    kv_heads = call.k.shape[-2]
    group = call.q.shape[-2] // kv_heads
    tiles = _most_tiles(call, call.k, keys) * kv_heads
    wanted = _BUSY_WAVES * multiprocessors(call.q.get_device())
    return next((n for n in range(1, group) if group % n == 0 and n * tiles >= wanted), group)


def _most_tiles(call: Call, tensor: torch.Tensor, tile_rows: int) -> int:
    rows, sequences = tensor.shape[-3], table_sequences(call)
    if call.cu_seqlens_q is None:
        return sequences * -(-rows // tile_rows)
    return min(rows, rows // tile_rows + sequences)
