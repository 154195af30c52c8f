"""Streams rows from any addresses through shared memory, by cp.async of the whole block."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from ..primitives import async_copy
from ..primitives.channel import Channel
from ..primitives.scalar import ceil_div, larger, thread_index
from ..primitives.shared_memory import tile_bytes
from ..primitives.tile import Tile
from .variants import NOTE_BYTES


@dataclass(frozen=True)
class TileStream:
    """Eight threads look up and copy each row. One that does not exist reads as 0."""

    variant: Any  # with `streaming` and `memory`
    rows: Any  # `KeyRows` or `QueryRows`
    tensors: tuple[cute.Tensor, ...]
    steps: Int32

    @staticmethod
    def open(variant: Any, rows: Any, *tensors: cute.Tensor) -> "TileStream":
        streaming = variant.streaming
        steps = ceil_div(larger(rows.run.hi - rows.run.lo, 0), streaming.rows)
        stream = TileStream(variant, rows, tensors[: len(streaming.dims)], steps)
        for step in range(streaming.stages - 1):
            stream._start(Int32(step))
        return stream

    def take(self, step: Int32) -> tuple[Tile, Tile]:
        """Wait for a step's tiles, and refill those of the step before. Latent keys are both."""
        stages = self.variant.streaming.stages
        async_copy.wait(pending=stages - 2)
        self._start(step + (stages - 1))
        tiles = self._tiles(step)
        return tiles[0], tiles[-1]

    def note(self, step: Int32, row: Int32) -> Any:
        return self.rows.staged_note(self._note_address(step, row))

    @cute.jit
    def _start(self, step: Int32) -> None:
        if (step < self.steps) & (thread_index() < 8 * self.variant.streaming.rows):
            self._copy(step, thread_index() >> 3)
        async_copy.commit()

    def _copy(self, step: Int32, index: Int32) -> None:
        streaming = self.variant.streaming
        row = self.rows.row(step * streaming.rows + index)
        sources = self.rows.addresses(row, self.tensors)
        for tile, source, dim in zip(self._tiles(step), sources, streaming.dims, strict=True):
            async_copy.load_row(tile, index, source, dim)
        if streaming.has_notes:
            self.rows.stage_note(row, self._note_address(step, index), (thread_index() & 7) == 0)

    def _tiles(self, step: Int32) -> list[Tile]:
        rows, dims, *_ = self.variant.streaming
        first, dtype = self._buffer("tiles", step), self.tensors[0].element_type
        return [Tile(first + i * tile_bytes(rows, dims[0]), rows, dtype) for i in range(len(dims))]

    def _note_address(self, step: Int32, row: Int32) -> Int32:
        return self._buffer("notes", step) + NOTE_BYTES * row

    def _buffer(self, name: str, step: Int32) -> Int32:
        return Channel.of(self.variant.memory, name, readers=0).buffer(step)
