"""The keys that a block of the reference's rows meets, and the products over them.

Rows are laid out as `(batch, kv_heads, group, rows, dim)`, and k and v as
`(batch, kv_heads, keys, dim)`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class SharedKeys(NamedTuple):
    """The same for every row."""

    numbers: Tensor  # within the sequence, to broadcast against the scores
    hidden: Tensor  # likewise: where they lie outside a row's interval
    selection: slice | Tensor

    def dot(self, rows: Tensor, x: Tensor) -> Tensor:
        """Each row's product with each of its keys' rows of `x`."""
        return _per_row(rows, x[..., self.selection, :].mT)

    def combine(self, weights: Tensor, x: Tensor) -> Tensor:
        """Each row's weighted sum of its keys' rows of `x`."""
        return _per_row(weights, x[..., self.selection, :])

    def add_to(self, target: Tensor, weights: Tensor, rows: Tensor) -> None:
        """Give each key the weighted sum of the rows, over all heads of its group."""
        target[..., self.selection, :] += weights.flatten(2, 3).mT @ rows.flatten(2, 3)


class ChosenKeys(NamedTuple):
    """Each row's own. Both fields are `(batch, kv_heads or 1, 1, rows, count)`."""

    numbers: Tensor  # 0 where hidden
    hidden: Tensor

    def dot(self, rows: Tensor, x: Tensor) -> Tensor:
        return torch.einsum("bhgrd,bhrcd->bhgrc", rows, self._seen(x[self._places(x)]))

    def combine(self, weights: Tensor, x: Tensor) -> Tensor:
        return torch.einsum("bhgrc,bhrcd->bhgrd", weights, self._seen(x[self._places(x)]))

    def add_to(self, target: Tensor, weights: Tensor, rows: Tensor) -> None:
        sums = torch.einsum("bhgrc,bhgrd->bhrcd", weights, rows)
        target.index_put_(self._places(target), self._seen(sums), accumulate=True)

    def _places(self, x: Tensor) -> tuple[Tensor, ...]:
        entry, head = (torch.arange(size, device=x.device) for size in x.shape[:2])
        return entry.view(-1, 1, 1, 1), head.view(-1, 1, 1), self.numbers[:, :, 0]

    def _seen(self, by_key: Tensor) -> Tensor:
        """In place. The stand-in for a hidden key may hold NaN."""
        return by_key.masked_fill_(self.hidden[:, :, 0, ..., None], 0)


def _per_row(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`, without a copy of the matrix for each head of the group."""
    return (rows.flatten(2, 3) @ matrix).view(*rows.shape[:-1], matrix.shape[-1])
