"""A block mask as kernels read it, and its bits applied to a fragment of scores."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute

from fa_core.backend.cells import CELL

from ..primitives import fragment
from ..primitives.memory import address_of, load
from ..primitives.scalar import ptx, select, smaller
from .features import Features
from .list_layout import CELL_BYTES

_WORD_KEYS = 32
_HALF_BYTES = CELL_BYTES // 2
_PAIR_OF_EACH_BYTE = 0x03030303


class MaskCells(NamedTuple):
    """As in `fa_core.backend.cells`."""

    cells: cute.Tensor
    bits: cute.Tensor

    @staticmethod
    def split(features: Features, arguments: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        """The mask that a program's arguments begin with, if any, and the rest."""
        if not features.block_mask:
            return None, arguments
        return MaskCells(*arguments[:2]), arguments[2:]

    def place(self, *index: Int32) -> Int32:
        """By batch entry, head, row and column. The last one stands in for any after it."""
        within = (smaller(i, size - 1) for i, size in zip(index, self.cells.shape, strict=True))
        return load(address_of(self.cells, *within), Int32)[0]

    def bits_at(self, place: Int32) -> Int64:
        is_valid = Uint32(place) < Uint32(self.bits.shape[0])
        return address_of(self.bits, select(is_valid, place, 0))


@dataclass(frozen=True)
class StepBits:
    """The cells that a fragment crosses in one step."""

    is_partial: Boolean  # if not, they are full, and are not read
    cells: list[Any]  # the addresses of their bits, in shared or in global memory
    row: Int32  # the fragment's first, within its cell
    key: Int32
    half_bytes: Constexpr[int] = _HALF_BYTES  # from a row's first word to its second
    has_one_row: Any = None  # which stands for all, if that is known

    @cute.jit
    def hide_keys(self, scores: cute.Tensor) -> None:
        """Set to -inf what the mask hides, where columns are keys."""
        if self.is_partial:
            for cell in cutlass.range_constexpr(len(self.cells)):
                self.hide_keys_of_cell(scores, cell)

    @cute.jit
    def hide_queries(self, scores: cute.Tensor) -> None:
        """The same where columns are queries."""
        if self.is_partial:
            if cutlass.const_expr(self.has_one_row is None):
                self._hide_queries(scores)
            elif self.has_one_row:
                self._hide_all_queries(scores)
            else:
                self._hide_queries(scores)

    def _own_bits(self, cell: int, keys: int) -> Uint32:
        """Byte n has the bits of the nth four scores in each 32 keys."""
        seen = Uint32(0)
        for first in range(0, min(keys, CELL), _WORD_KEYS):
            for half in range(2):
                (word,) = self._words(cell, self.key + first, fragment.own_row(half), 1)
                own = (Uint32(word) >> Uint32(fragment.own_column())) & _PAIR_OF_EACH_BYTE
                seen |= own << first // 8 + 2 * half
        # Or LLVM would test the bits where they were.
        return ptx("mov.b32 {$w0}, {$r0};", seen, results=(Uint32,))

    def hide_keys_of_cell(self, scores: cute.Tensor, cell: int) -> None:
        """For a step that is known to be partial."""
        size = cute.size(scores)
        seen = self._own_bits(cell, 2 * size)
        # In the order of the bits: the compiler turns them into predicates eight at a time.
        for bit in range(32):
            if (i := 32 * cell + 4 * (bit & 4) + 4 * (bit >> 3) + (bit & 3)) < size:
                scores[i] = select((seen >> bit) & 1 != 0, scores[i], -Float32.inf)

    def _hide_queries(self, scores: cute.Tensor) -> None:
        own = [Int32(1) << (self.key & 31) + fragment.own_row(half) for half in range(2)]
        for first in range(0, cute.size(scores), 4):
            cell, row = divmod(fragment.column(first), CELL)
            words = self._words(cell, self.key, fragment.own_column() + row, 2)
            for i in range(first, first + 4):
                is_seen = words[i & 1] & own[fragment.half(i)] != 0
                scores[i] = select(is_seen, scores[i], -Float32.inf)

    def _hide_all_queries(self, scores: cute.Tensor) -> None:
        (word,) = self._words(0, self.key, Int32(0), 1)
        seen = [(word >> (self.key & 31) + fragment.own_row(half)) & 1 != 0 for half in range(2)]
        for i in range(cute.size(scores)):
            scores[i] = select(seen[fragment.half(i)], scores[i], -Float32.inf)

    def _words(self, cell: int, key: Int32, ahead: Int32, rows: int) -> list[Int32]:
        offset = (key & _WORD_KEYS) * (self.half_bytes // _WORD_KEYS) + 4 * (self.row + ahead)
        return load(self.cells[cell] + offset, Int32, rows)
