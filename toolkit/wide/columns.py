"""One warp cannot hold 16 wide rows, so several divide the columns of every panel among them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from ..primitives import fragment, mma
from ..primitives.memory import load, registers, slice_of, store_if
from ..primitives.scalar import as_predicate, lane_index, select, smaller
from ..primitives.shared_memory import PANEL_COLUMNS, panel_count
from ..primitives.tile import Tile, Transposed

_STORED_AT_ONCE = 32  # columns: 16 bytes from each lane of a quad


@dataclass(frozen=True)
class ColumnShare:
    """In registers, a warp's columns follow one another as if they were a whole fragment.

    `rows` are the addresses of this thread's two rows. A row at address 0 is not written.
    """

    first: Int32 | int  # within a panel
    width: int  # of each panel
    first_panel: int = 0

    def accumulator(self, dim: int) -> cute.Tensor:
        return fragment.accumulator(panel_count(dim) * self.width, 0.0)

    def load(self, rows: Sequence[Int64], dim: int, dtype: Any) -> cute.Tensor:
        """A left operand, with 0 past `dim`."""
        words = registers(panel_count(dim) * self.width // 4, Int32)
        for i in range(cute.size(words)):
            ahead = self._ahead(2 * i)
            address, is_inside = rows[i & 1] + Int64(2 * self._own), self._own + ahead < dim
            if self._is_inside(ahead, dim):
                words[i] = load(address + 2 * ahead, Int32)[0]
            else:
                nearest = rows[i & 1] + Int64(2 * smaller(self._own + ahead, dim - 2))
                words[i] = select(is_inside, load(nearest, Int32)[0], 0)
        return cute.recast_tensor(words, dtype)

    def partial_scores(self, left: cute.Tensor, tile: Tile, dim: int) -> cute.Tensor:
        """These columns' part of `left @ tile.T`."""
        scores = fragment.accumulator(tile.rows, 0.0)
        for own, right in self._panels(left, tile, dim):
            mma.multiply([scores], [own], right, self.width, accumulate=True)
        return scores

    def accumulate(self, result: cute.Tensor, weights: cute.Tensor, tile: Tile, dim: int) -> None:
        """These columns of `result += weights @ tile`."""
        for own, right in self._panels(result, tile, dim):
            mma.multiply([own], [weights], Transposed(right), tile.rows, accumulate=True)

    def store(self, result: cute.Tensor, rows: Sequence[Int64], dim: int, dtype: Any) -> None:
        elements = min(self.width, _STORED_AT_ONCE) // 2
        for first, ahead in self._before(dim, range(0, cute.size(result), elements)):
            places = []
            for address in rows:
                exists = address != 0
                if not self._is_inside(ahead, dim):
                    exists &= self.first + ahead + 8 * (lane_index() & 3) < dim
                places.append((address + Int64(2 * self.first) + 2 * ahead, exists))
            fragment.scatter_rows(slice_of(result, first, elements), dtype, places.__getitem__)

    def store_floats(self, result: cute.Tensor, rows: Sequence[Int64], dim: int) -> None:
        for i, address, exists in self._float_pairs(result, rows, dim):
            store_if(exists, address, [result[i], result[i + 1]])

    def add_floats(
        self, result: cute.Tensor, rows: Sequence[Int64], dim: int, at_once: int
    ) -> None:
        """Atomically, one or two in an instruction."""
        form = "v2.f32 [{$r0}], {{$r1}, {$r2}}" if at_once == 2 else "f32 [{$r0}], {$r1}"
        for i, address, exists in self._float_pairs(result, rows, dim):
            for j in range(0, 2, at_once):
                operands = [address + 4 * j, *(result[i + j + n] for n in range(at_once))]
                code = f"red.relaxed.gpu.global.add.{form};"
                cute.arch.inline_ptx(code, read_only_args=operands, predicate=as_predicate(exists))

    @property
    def _own(self) -> Int32:
        return self.first + fragment.own_column()

    def _ahead(self, element: int) -> int:
        """How many columns an element lies after this thread's first in the first panel."""
        panel, within = divmod(fragment.column(element), self.width)
        return (self.first_panel + panel) * PANEL_COLUMNS + within

    def _before(self, dim: int, elements: range) -> list[tuple[int, int]]:
        """With `_ahead`, those that lie inside for any thread."""
        return [(i, self._ahead(i)) for i in elements if self._ahead(i) < dim]

    @staticmethod
    def _is_inside(ahead: int, dim: int) -> bool:
        """Whether its whole panel is."""
        return ahead // PANEL_COLUMNS < dim // PANEL_COLUMNS

    def _panels(self, own: cute.Tensor, tile: Tile, dim: int) -> list[tuple[cute.Tensor, Tile]]:
        elements = self.width // 2
        return [
            (
                slice_of(own, panel * elements, elements),
                tile.view(panel=panel).from_column(self.first),
            )
            for panel in range(panel_count(dim))
        ]

    def _float_pairs(
        self, result: cute.Tensor, rows: Sequence[Int64], dim: int
    ) -> Iterator[tuple[int, Int64, Boolean]]:
        for i, ahead in self._before(dim, range(0, cute.size(result), 2)):
            address = rows[fragment.half(i)]
            exists = address != 0
            if not self._is_inside(ahead, dim):
                exists &= self._own + ahead < dim
            yield i, address + Int64(4 * self._own) + 4 * ahead, exists
