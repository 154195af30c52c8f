"""The tensor that the mask function sends to the attention function.

It is int32 `(batch, 1, rows, columns)`, which transformers takes for a finished mask. What the host
must know is in its shape, because that survives compiling, checkpointing and a change of device:

- A row for each query holds `lo`, `hi`, `own_key` and `is_real`.
- A fifth column says that the mask is `causal`.
- Rows after the queries' hold `real_keys`, laid end to end.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fa_core.integrations.transformers.intervals import Intervals

_COLUMNS = 4


class Mask(NamedTuple):
    keys: Intervals
    own_key: Tensor  # each query's index among the keys, which a static cache hides
    is_real: Tensor  # false for a query that is padding, unless it is the only query
    causal: bool  # whether `keys` lie within bottom-right causal
    real_keys: Tensor | None  # (batch, seq_k), if `keys` include padding


def encode(mask: Mask, batch: int, seq_q: int) -> Tensor:
    columns = [*mask.keys, mask.own_key, mask.is_real]
    if mask.causal:
        columns.append(mask.own_key)  # never read
    table = torch.stack([x.expand(batch, seq_q) for x in columns], -1).int()
    if mask.real_keys is not None:
        width = len(columns)
        tail = pad(mask.real_keys.int(), (0, -mask.real_keys.shape[1] % width))
        table = torch.cat([table, tail.unflatten(1, (-1, width)).expand(batch, -1, -1)], 1)
    return table[:, None]


def is_ours(tensor: Tensor) -> bool:
    if tensor.dtype != torch.int32 or tensor.ndim != 4 or tensor.shape[1] != 1:
        return False
    return tensor.shape[3] == _COLUMNS or tensor.shape[3] == _COLUMNS + 1


def fits(tensor: Tensor, seq_q: int, seq_k: int) -> bool:
    rows, width = tensor.shape[2:]
    return rows == seq_q or rows == 1 or rows == seq_q + (seq_k + width - 1) // width


def decode(tensor: Tensor, seq_q: int, seq_k: int) -> Mask:
    table, real_keys = tensor[:, 0], None
    if table.shape[1] > seq_q:
        table, real_keys = table[:, :seq_q], table[:, seq_q:].flatten(1)[:, :seq_k].bool()
    lo, hi, own_key, is_real, *causal = table.unbind(-1)
    return Mask(Intervals(lo, hi), own_key, is_real, len(causal) > 0, real_keys)
