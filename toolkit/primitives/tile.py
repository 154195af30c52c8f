"""Tiles of 16-bit values in shared memory, as TMA writes them and tensor cores read them."""

from dataclasses import dataclass, replace
from typing import Any

from cutlass import AddressSpace, Int32, cute

from .fragment import own_column, own_row
from .memory import store
from .scalar import lane_index, ptx
from .shared_memory import PANEL_COLUMNS, PANEL_ROW_BYTES, panel_count

PRODUCT_STEP = 16  # of the summed index, in one instruction


@dataclass(frozen=True)
class Tile:
    """Panels of 64 columns, one after another.

    In a panel, the 16-byte chunk `c` of row `r` is stored at position `c ^ (r % 8)` of that row.
    """

    address: Int32
    rows: int  # of a whole panel, also in a view that starts further down
    dtype: Any
    first_chunk: Any = 0

    def view(self, row: Int32 | int = 0, panel: Int32 | int = 0) -> "Tile":
        """The part from a row that is a multiple of 8, and from a panel."""
        return replace(self, address=self.address + (panel * self.rows + row) * PANEL_ROW_BYTES)

    def from_column(self, column: Int32 | int) -> "Tile":
        """The part from a multiple of 16 columns. TMA and wgmma cannot take such a view."""
        return replace(self, first_chunk=self.first_chunk + (column >> 3))

    def pointer(self) -> cute.Pointer:
        assert isinstance(self.first_chunk, int) and self.first_chunk == 0
        return cute.make_ptr(
            self.dtype,
            self.address,
            AddressSpace.smem,
            assumed_align=1024,
            swizzle_=cute.make_swizzle(3, 4, 3),
        )

    def chunk(self, row: Int32, chunk: Int32 | int = 0) -> Int32:
        """The address of one of a row's first two chunks, or of any if the view starts a panel."""
        panel, within = self.first_chunk >> 3, (self.first_chunk & 7) + chunk
        return self.view(panel=panel).address + (row * PANEL_ROW_BYTES + 16 * (within ^ (row & 7)))

    def load_block(self, *, down_first: bool, transposed: bool = False) -> list[Int32]:
        """Read the first 16 x 16 values as four 8 x 8 matrices, going down or across first."""
        return _load_matrices(self._matrix_rows(down_first), 4, transposed)

    def load_matrices(self, row: Int32, count: int, *, transposed: bool) -> list[Int32]:
        """Read 8 x 8 matrices from the first chunk. Each of the first lanes names one row."""
        return _load_matrices(self.chunk(row), count, transposed)

    def store_fragment(self, operand: cute.Tensor) -> None:
        """Write this warp's left operand to the first 16 rows."""
        words = cute.recast_tensor(operand, Int32)
        for i in range(cute.size(words)):
            chunk = self.from_column(16 * (i >> 2)).chunk(own_row(0), (i >> 1) & 1)
            store(chunk + 2 * own_column() + 8 * (i & 1) * PANEL_ROW_BYTES, [words[i]])

    def store_transposed(self, operand: cute.Tensor) -> None:
        """Write this warp's left operand to the first 16 columns. This needs stmatrix."""
        words = cute.recast_tensor(operand, Int32)
        for block in range(cute.size(words) // 4):
            ptx(
                "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [{$r0}], "
                "{{$r1}, {$r2}, {$r3}, {$r4}};",
                self._matrix_rows(down_first=False) + 16 * block * PANEL_ROW_BYTES,
                *(words[4 * block + i] for i in range(4)),
            )

    def _matrix_rows(self, down_first: bool) -> Int32:
        lane = lane_index()
        if down_first:
            return self.chunk(lane & 15, lane >> 4)
        return self.chunk((lane & 7) + 8 * (lane >> 4), (lane >> 3) & 1)


def _load_matrices(row: Int32, count: int, transposed: bool) -> list[Int32]:
    form, words = ".trans" if transposed else "", ", ".join(f"{{$w{i}}}" for i in range(count))
    code = f"ldmatrix.sync.aligned.m8n8.x{count}{form}.shared.b16 {{{words}}}, [{{$r0}}];"
    return list(ptx(code, row, results=(Int32,) * count))


@dataclass(frozen=True)
class Transposed:
    """An operand of a product whose summed index runs down the rows of its tile."""

    tile: Tile


def by_step(operand: Tile | Transposed, extent: int, steps: int) -> cute.Tensor:
    """View an operand of wgmma or tcgen05 as ((kept index, summed index), 1, step)."""
    tile = operand.tile if isinstance(operand, Transposed) else operand
    panel = tile.rows * PANEL_COLUMNS
    if isinstance(operand, Transposed):
        layout = cute.make_layout(
            (((PANEL_COLUMNS, extent // PANEL_COLUMNS), PRODUCT_STEP), 1, steps),
            stride=(((1, panel), PANEL_COLUMNS), 0, PRODUCT_STEP * PANEL_COLUMNS),
        )
    else:
        layout = cute.make_layout(
            (
                (extent, PRODUCT_STEP),
                1,
                (PANEL_COLUMNS // PRODUCT_STEP, panel_count(steps * PRODUCT_STEP)),
            ),
            stride=((PANEL_COLUMNS, 1), 0, (PRODUCT_STEP, panel)),
        )
    return cute.make_tensor(tile.pointer(), layout)
