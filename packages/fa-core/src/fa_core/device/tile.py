"""Tiles of 16-bit values in shared memory, as TMA writes them and tensor cores read them."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from fa_core.device.memory import registers
from fa_core.device.scalar import lane_index, ptx
from fa_core.kernels.shared_memory import PANEL_COLUMNS, PANEL_ROW_BYTES


@dataclass(frozen=True)
class Tile:
    """Panels of 64 columns, one after another.

    In a panel, the 16-byte chunk `c` of row `r` is stored at position `c ^ (r % 8)` of that row.
    """

    address: Int32
    rows: int  # of a whole panel, also in a view that starts further down
    dtype: Any

    def view(self, row: Int32 | int = 0, panel: Int32 | int = 0) -> "Tile":
        """The part from a row that is a multiple of 8, and from a panel."""
        offset = (panel * self.rows + row) * PANEL_ROW_BYTES
        return Tile(self.address + offset, self.rows, self.dtype)

    def pointer(self) -> cute.Pointer:
        return cute.make_ptr(
            self.dtype,
            self.address,
            cute.AddressSpace.smem,
            assumed_align=1024,
            swizzle_=cute.make_swizzle(3, 4, 3),
        )

    def load_strip(self, columns: int) -> cute.Tensor:
        """Read the first 16 rows into this warp's registers, as the left operand of a product."""
        operand = registers(columns // 2, self.dtype)
        words, lane = cute.recast_tensor(operand, Int32), lane_index()
        for block in range(columns // 16):
            panel, first_chunk = divmod(2 * block, PANEL_COLUMNS // 8)
            address = self.view(panel=panel)._chunk(lane & 15, first_chunk + (lane >> 4))
            loaded = ptx(
                "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{$w0}, {$w1}, {$w2}, {$w3}}, [{$r0}];",
                address,
                results=(Int32,) * 4,
            )
            for i, word in enumerate(loaded):
                words[4 * block + i] = word
        return operand

    def store_transposed(self, operand: cute.Tensor, strip: Int32) -> None:
        """Write this warp's rows as the 16 columns from `16 * strip` of the first panel."""
        words, lane = cute.recast_tensor(operand, Int32), lane_index()
        address = self._chunk((lane & 7) + 8 * (lane >> 4), 2 * strip + ((lane >> 3) & 1))
        for block in range(cute.size(words) // 4):
            ptx(
                "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [{$r0}], "
                "{{$r1}, {$r2}, {$r3}, {$r4}};",
                address + 16 * block * PANEL_ROW_BYTES,
                *(words[4 * block + i] for i in range(4)),
            )

    def _chunk(self, row: Int32, chunk: Int32) -> Int32:
        return self.address + row * PANEL_ROW_BYTES + 16 * (chunk ^ (row & 7))
