"""The scratch memory of a call with a block mask. The arithmetic serves host and device alike."""

from __future__ import annotations

import math
from typing import NamedTuple

from fa_core.backend.cells import CELL

from ..primitives.sizes import Count

CELL_BYTES = CELL * CELL // 8
ENTRY_FLAGS = 10  # the lowest bits of a `ListEntry`
_HEADER_BYTES = 16  # for the scheduler's counter, as in a `SequenceTable`


class ListLayout(NamedTuple):
    """The tiles in the order in which they go out, the length of each list, and the lists.

    A list has an entry for each step of one resident tile. Batch entries or heads that have the
    same masks share their lists.
    """

    batch: Count
    heads: Count  # that have tiles of their own
    tiles: Count  # of one head
    list_batch: Count  # 1 or `batch`
    list_heads: Count  # 1 or `heads`
    capacity: Count  # of a list
    entry_bytes: Count

    @property
    def all_tiles(self) -> Count:
        return self.batch * self.heads * self.tiles

    @property
    def lists(self) -> Count:
        return self.list_batch * self.list_heads * self.tiles

    def order(self, number: Count) -> Count:
        return _HEADER_BYTES + 4 * number

    def length(self, number: Count) -> Count:
        return self.order(number + self.all_tiles)

    def entries(self, number: Count) -> Count:
        return self.length(number * 0 + self.lists) + number * self.capacity * self.entry_bytes

    @property
    def size(self) -> Count:
        return self.entries(self.lists)


def cells_across(tile: int) -> int:
    """The most that a tile meets, which starts at a multiple of its own size."""
    return -(-(tile + CELL - math.gcd(tile, CELL)) // CELL)
