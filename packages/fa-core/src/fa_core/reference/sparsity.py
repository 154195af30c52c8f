"""The keys that a block mask or a boolean bias leaves to a block of the reference's rows."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_core.backend import Call
from fa_core.backend.cells import CELL, EMPTY, cell_count
from fa_core.reference.groups import SequenceGroup


def kept_keys(call: Call, group: SequenceGroup, rows: slice, keys: Tensor) -> Tensor:
    """Those of these keys that some row may see. Off the CPU, to know would wait for the device."""
    if not call.q.is_cpu or call.cu_seqlens_q is not None:
        return keys
    if call.mask_cells is not None:
        keys = keys[(_cells(call, group, rows) != EMPTY).flatten(0, 2).any(0)[keys // CELL]]
    if call.bias is not None and call.bias.dtype == torch.bool:
        bias = _own(call.bias, group)[:, :, rows if call.bias.shape[2] > 1 else slice(1)]
        keys = keys[bias.any((0, 1, 2))[keys % bias.shape[3]]]
    return keys


def visible(call: Call, group: SequenceGroup, rows: slice, keys: Tensor) -> Tensor:
    """The block mask, to broadcast against scores `(batch, kv_heads, group, rows, keys)`."""
    assert call.mask_bits is not None
    row = torch.arange(rows.start, rows.stop, device=keys.device)
    cells = _cells(call, group, rows)[:, :, row // CELL - rows.start // CELL]
    cells = cells.unflatten(1, (min(call.k.shape[2], cells.shape[1]), -1))
    places = cells.take_along_dim(keys[(None,) * (5 - keys.ndim)] // CELL, -1)
    words = call.mask_bits[places, keys // 32 % 2, row[:, None] % CELL]
    return (words >> (keys % 32).int() & 1).bool()


def _cells(call: Call, group: SequenceGroup, rows: slice) -> Tensor:
    assert call.mask_cells is not None
    return _own(call.mask_cells, group)[:, :, rows.start // CELL : cell_count(rows.stop)]


def _own(tensor: Tensor, group: SequenceGroup) -> Tensor:
    return tensor if len(tensor) == 1 else group.queries.take(tensor)
