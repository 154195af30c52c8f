"""The table of a packed call's sequences. The arithmetic serves host and device alike."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .sizes import Count


class Padding(NamedTuple):
    """Whether the rows outside `cu_seqlens` are this launch's to clear, or another's sequences."""

    before: Count
    after: Count


@dataclass(frozen=True)
class SequenceTable:
    """The scheduler's counter, then, if packed, a row of four int32 for each sequence boundary.

    The rows before the first sequence and those after the last are two more sequences.
    """

    COUNTER = 0
    ROW_BYTES = 16

    @staticmethod
    def sequences(cu_seqlens_size: Count) -> Count:
        return cu_seqlens_size + 1

    @classmethod
    def row(cls, boundary: Count) -> Count:
        return (boundary + 1) * cls.ROW_BYTES

    @classmethod
    def size(cls, sequences: int) -> int:
        return cls.row(sequences + 1)
