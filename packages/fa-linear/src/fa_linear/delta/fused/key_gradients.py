"""From a value head's part of a chunk's dq and dk to the key head's, a row to 8 lanes.

Each value head has a block of its own. It adds its part to what the block before it has written, so
the sums have a fixed order and pass through L2. A block's `progress` counts the chunks that it has
written. Blocks start in the order of their indices, so the one that is awaited is running or done.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import load, load_acquire, store_if, store_release
from fa_linear._toolkit.primitives.scalar import thread_index
from fa_linear._toolkit.primitives.sequences import Span
from fa_linear._toolkit.primitives.shared_memory import PANEL_ROW_BYTES
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.fused.config import SCAN_THREADS
from fa_linear.delta.kda.config import TILE_BYTES
from fa_linear.delta.kernels.gradients import DeltaGradientTensors, without_radial_part
from fa_linear.delta.kernels.layouts import CHUNK
from fa_linear.delta.kernels.predicated import load_or_zero
from fa_linear.delta.kernels.problem import DeltaProblem, row_address
from fa_linear.delta.kernels.subtiles import Words

_LANES = 8
_PANELS = range(2)
_THREAD = 4 * 32  # its warp has no pairs of tokens to decay, and so has time to spare


@dataclass(frozen=True)
class KeyGradients:
    problem: DeltaProblem
    results: DeltaGradientTensors
    progress: Int64  # this block's, which follows that of the block before
    head: Int32  # of the keys
    member: Int32  # of its group

    @cute.jit
    def publish(self, chunks: Int32) -> None:
        """A barrier has passed since so many were stored."""
        if (thread_index() == _THREAD) & (self.member + 1 < self.problem.group):
            store_release(self.progress, chunks)

    @cute.jit
    def await_earlier_heads(self, chunks: Int32) -> None:
        """A barrier must follow."""
        if (thread_index() == _THREAD) & (self.member > 0):
            while load_acquire(self.progress - 4) < chunks:
                pass

    def of_earlier_heads(self, span: Span) -> list[Words]:
        return [
            [
                word
                for panel in _PANELS
                for word in load_or_zero(
                    exists & (self.member > 0), address + panel * PANEL_ROW_BYTES, Int32, 4
                )
            ]
            for _, _, exists, address in self._rows(span)
        ]

    @cute.jit
    def store(self, span: Span, parts: Int32, inputs: Int32, earlier: list[Words]) -> None:
        """`parts` are the tiles of dk and dq in shared memory, and `inputs` those of k and q."""
        if (self.problem.normalize != 0) & (self.member + 1 == self.problem.group):
            self._store(span, parts, inputs, earlier)
        else:
            self._store(span, parts, None, earlier)

    def _store(self, span: Span, parts: Int32, inputs: Int32 | None, earlier: list[Words]) -> None:
        arithmetic = self.problem.arithmetic
        for (tile, row, exists, address), before in zip(self._rows(span), earlier, strict=True):
            total = arithmetic.rounded_sums(before, self._read_row(parts + tile, row))
            if inputs is not None:
                x = self._read_row(inputs + tile, row)
                total = without_radial_part(arithmetic, x, total, _LANES)
            for panel in _PANELS:
                store_if(
                    exists, address + panel * PANEL_ROW_BYTES, total[4 * panel : 4 * panel + 4]
                )

    def _rows(self, span: Span) -> Iterator[tuple[int, Int32, Boolean, Int64]]:
        """This thread's: the offset of a tile, a row, whether it exists, and where it goes."""
        for i, tensor in enumerate((self.results.dk, self.results.dq)):
            for first in range(0, CHUNK, SCAN_THREADS // _LANES):
                row = first + (thread_index() >> 3)
                address = row_address(tensor, span, row, self.head)
                address += Int64(16 * (thread_index() & 7))
                yield i * TILE_BYTES, row, row < span.length, address

    def _read_row(self, address: Int32, row: Int32) -> Words:
        tile = Tile(address, CHUNK, self.problem.k.element_type)
        places = (tile.view(panel=panel).chunk(row, thread_index() & 7) for panel in _PANELS)
        return [word for place in places for word in load(place, Int32, 4)]
