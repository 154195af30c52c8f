"""Layouts of the scratch memory that kernels share. The arithmetic serves host and device alike."""

from __future__ import annotations

from dataclasses import dataclass

from ..primitives.shared_memory import panel_count
from ..primitives.sizes import Count

OCTET_ROWS = 8
OCTET_BYTES = OCTET_ROWS * 64 * 4


@dataclass(frozen=True)
class RowRecord:
    """What the backward needs to know of one head's query tile, fetched in one copy.

    Four arrays with a value for each row come first, then two intervals of keys, then semaphores
    that order the additions to dQ. They start at the first key tile that the rows reach, or at
    `OPEN` if any order will do.

    In a `folded` record, lse and delta are one array, which tensor cores subtract from S and dP. A
    row of it has each as three bf16 terms and a 0, and the lse is in the units of q . k.

    A `modified` record ends with three words for the tile (whether its lse is large, ALiBi's slope
    and the first row's position), and an array of dropout's bits.
    """

    rows: int
    folded: bool = False
    modified: bool = False

    SEMAPHORES = 4
    OPEN = -1
    FOLDED_BYTES = 16

    def array(self, name: str) -> int:
        names = ("lo", "count", "folded") if self.folded else ("lo", "count", "lse", "delta")
        return 4 * self.rows * names.index(name)

    @property
    def common_keys(self) -> int:
        return (8 + (self.FOLDED_BYTES if self.folded else 8)) * self.rows

    @property
    def reached_keys(self) -> int:
        return self.common_keys + 8

    @property
    def semaphores(self) -> int:
        return self.reached_keys + 8

    @property
    def modifiers(self) -> int:
        return self.semaphores + 4 * self.SEMAPHORES

    @property
    def dropout_bits(self) -> int:
        return self.modifiers + 16

    @property
    def size(self) -> int:
        return self.dropout_bits + 4 * self.rows if self.modified else self.modifiers

    def offset(self, head: Count, tile: Count, heads: Count) -> Count:
        return (tile * heads + head) * self.size


@dataclass(frozen=True)
class QueryGradientSums:
    """dQ in fp32, indexed by head, panel of 64 columns and octet of 8 tokens.

    An octet is the transposed 64 x 8 block as four warps hold it, four floats a thread. Each
    sequence starts a new octet, so padding is at most 8 rows a sequence.
    """

    head_dim: int
    floats_at_once: int = 4  # or 1: how many a thread adds in one instruction

    def in_octet(self, warp: Count, lane: Count, element: int) -> Count:
        """The byte offset of a thread's float, such that a warp's additions are contiguous."""
        if self.floats_at_once == 1:
            return 4 * (128 * warp + 32 * element + lane)
        return 4 * (128 * warp + 4 * lane + element)

    @staticmethod
    def octet(first_row: Count, sequence: Count) -> Count:
        """Where a sequence starts, or for the end of the last one, the number of octets."""
        return (first_row >> 3) + sequence

    def size(self, heads: int, rows: int, sequences: int) -> int:
        return int(self.offset(heads, 0, 0, self.octet(rows, sequences)))

    def offset(self, head: Count, panel: Count, octet: Count, octets: Count) -> Count:
        return ((head * panel_count(self.head_dim) + panel) * octets + octet) * OCTET_BYTES
