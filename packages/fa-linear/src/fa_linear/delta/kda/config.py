"""What is compiled into KDA's kernels, their chunk record, and their shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from fa_linear._toolkit.primitives.shared_memory import PANEL_COLUMNS, tile_bytes
from fa_linear.delta.kernels.config import (
    GRADIENT_WARPS,
    STASH_BYTES,
    DeltaConfig,
    DeltaMemoryMap,
    DeltaTuning,
)
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    SUBCHUNKS,
    SUBTILE,
    TRIANGLE_BYTES,
    VECTOR_BYTES,
    ChunkRecord,
    SystemLayout,
)

DK = 128  # a smaller one is padded. At 256, a scan's three tiles would not fit in 99 KB
TILE_BYTES = tile_bytes(CHUNK, DK)
CHANNELS_BYTES = 4 * DK  # a float for each key channel
SQUARE_BYTES = 4 * SUBTILE * SUBTILE  # a float for each pair of tokens in a subchunk
TUNING = DeltaTuning(scan_warps=4, scan_stages=1, panel=DK, gradient_stages=3)
GRADIENT_SUMS = DeltaMemoryMap(  # `subchunk_sums.py` explains them
    dscores=TRIANGLE_BYTES,
    dsystem=TRIANGLE_BYTES,
    squares=SUBCHUNKS * 2 * SQUARE_BYTES,
    to_subchunk=(SUBCHUNKS - 1) * SUBCHUNKS * CHANNELS_BYTES,
    to_state=SUBCHUNKS * CHANNELS_BYTES,
    carried=CHANNELS_BYTES,
    dbeta=DK // 32 * VECTOR_BYTES,
)


class KdaRecord:
    """A `ChunkRecord` whose vectors hold no decay, followed by all that does.

    That is the whole chunk's decay, and then unswizzled tiles, a panel at a time: the keys and
    the queries decayed since the chunk's start, and the keys decayed until its end.
    """

    DECAY = ChunkRecord.BYTES
    READ_KEYS = DECAY + CHANNELS_BYTES
    QUERIES = READ_KEYS + TILE_BYTES
    WRITTEN_KEYS = QUERIES + TILE_BYTES
    BYTES = WRITTEN_KEYS + TILE_BYTES


@dataclass(frozen=True)
class KdaConfig(DeltaConfig):
    @property
    def record_bytes(self) -> int:
        return KdaRecord.BYTES

    @property
    def prepare_memory(self) -> DeltaMemoryMap:
        """Decayed tiles hold one panel. In the end, the system takes the place of k and q."""
        assert 2 * TILE_BYTES >= SystemLayout.BYTES
        decayed = ("since_k", "since_q", "own_k", "own_q")
        return DeltaMemoryMap(
            k=TILE_BYTES,
            q=TILE_BYTES,
            **dict.fromkeys(decayed, tile_bytes(CHUNK, PANEL_COLUMNS)),
            **dict.fromkeys(("with_keys", "with_queries"), 2 * TRIANGLE_BYTES),
            totals=SUBCHUNKS * 4 * PANEL_COLUMNS,
            **dict.fromkeys(("key_norm", "query_norm", "write"), VECTOR_BYTES),
            stash=SUBCHUNKS * STASH_BYTES,
        )

    @property
    def scan_memory(self) -> DeltaMemoryMap:
        tiles = dict.fromkeys(("read_keys", "queries", "written_keys"), TILE_BYTES)
        return DeltaMemoryMap(**tiles, record=KdaRecord.READ_KEYS)

    @property
    def gradient_memory(self) -> DeltaMemoryMap:
        """Once the slices are through, sums of them take the place of the stages."""
        memory = DeltaMemoryMap(
            **dict.fromkeys(("q", "k", "written"), TILE_BYTES),
            stages=self.gradient_stages * self.gradient_stage.size,
            totals=SUBCHUNKS * CHANNELS_BYTES,
            vectors=ChunkRecord.BYTES - ChunkRecord.VECTORS,
            stash=GRADIENT_WARPS * STASH_BYTES,
        )
        assert GRADIENT_SUMS.size <= self.gradient_stages * self.gradient_stage.size
        memory.overlay("stages", GRADIENT_SUMS)
        return memory

    @property
    def shared_bytes(self) -> int:
        return max(super().shared_bytes, self.prepare_memory.size)
