"""The shared memory of the fused kernels."""

from __future__ import annotations

from dataclasses import dataclass

from fa_linear._toolkit.primitives.shared_memory import SharedMemory
from fa_linear._toolkit.primitives.sizes import round_up
from fa_linear.delta.kda.config import CHANNELS_BYTES, DK, GRADIENT_SUMS, TILE_BYTES, KdaRecord
from fa_linear.delta.kernels.config import (
    GRADIENT_WARPS,
    STASH_BYTES,
    DeltaConfig,
    DeltaMemoryMap,
)
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    SUBCHUNKS,
    SUBTILE,
    SUBTILE_BYTES,
    TRIANGLE_BYTES,
    VECTOR_BYTES,
    ChunkCheckpoint,
    ChunkRecord,
    SplitPoint,
    SystemLayout,
)

DIM = DK  # of keys and of values
SLICES = DIM // SUBTILE  # a warp of the scan has one
SCAN_THREADS = 32 * SLICES
SOLVER_THREADS = 32 * SUBCHUNKS
CHECKPOINT = ChunkCheckpoint(DIM, has_gradient=False)
SPLIT_POINT = SplitPoint(DIM, DIM)
OPERANDS = DeltaMemoryMap(k=TILE_BYTES, q=TILE_BYTES, record=round_up(ChunkRecord.BYTES, 1024))
PAIRS_BYTES = 2 * CHUNK * CHUNK

# KDA's products of keys with later keys and queries, as floats. Within a subchunk, each panel of
# channels has a square of pairs. Between two subchunks, they are two fragments.
WITHIN_PITCH = 8 * SUBTILE + 16
WITHIN_BYTES = SUBTILE * WITHIN_PITCH
BETWEEN_BYTES = 4 * SUBTILE_BYTES
SUBCHUNK_PAIRS = SUBCHUNKS * (SUBCHUNKS - 1) // 2
PAIR_PRODUCTS = DeltaMemoryMap(within=SLICES * WITHIN_BYTES, between=SUBCHUNK_PAIRS * BETWEEN_BYTES)

_SOLVER = {"system": (1, SystemLayout.BYTES), "factors": (1, 4 * VECTOR_BYTES)}
_SLICES = {
    "dv": (1, TILE_BYTES),
    "dout": (1, TILE_BYTES),
    "checkpoint": (1, SLICES * CHECKPOINT.size),
    "state_gradient": (1, SLICES * CHECKPOINT.state_gradient),
}


@dataclass(frozen=True)
class FusedConfig(DeltaConfig):
    permutes_columns = False
    overlaps_launches = True

    @property
    def checkpoint(self) -> ChunkCheckpoint:
        return CHECKPOINT

    @property
    def solving_memory(self) -> SharedMemory:
        stages = self.tuning.scan_stages
        return SharedMemory(
            stages=(stages, self.scan_stage.size),
            solved=(stages, 0),
            products=(1, 4 * TRIANGLE_BYTES),
            **_SOLVER,
        )

    @property
    def reverse_memory(self) -> SharedMemory:
        return SharedMemory(operands=(2, OPERANDS.size), **_SLICES, sums=(1, self._sums.size))

    @property
    def gradient_memory(self) -> DeltaMemoryMap:
        """The reverse scan's buffers, by the names that the gradient pass knows."""
        rings = self.reverse_memory.rings
        memory = DeltaMemoryMap(**{name: count * size for name, (count, size) in rings.items()})
        memory.overlay("sums", self._sums)
        return memory

    @property
    def _sums(self) -> DeltaMemoryMap:
        return DeltaMemoryMap(
            **dict.fromkeys(("dscores", "dsystem"), PAIRS_BYTES),
            **dict.fromkeys(("arriving", "written", "diagonal"), 2 * VECTOR_BYTES),
            leaving=SUBCHUNKS * VECTOR_BYTES,
            carried=4 * GRADIENT_WARPS,
        )

    @property
    def shared_bytes(self) -> int:
        return max(self.solving_memory.size, self.reverse_memory.size)


@dataclass(frozen=True)
class FusedKdaConfig(FusedConfig):
    """A record in shared memory ends with the chunk's decay, as a `KdaRecord` does."""

    @property
    def solving_memory(self) -> SharedMemory:
        return SharedMemory(
            inputs=(1, 2 * TILE_BYTES),
            values=(1, TILE_BYTES),
            tiles=(2, 3 * TILE_BYTES),
            solved=(2, KdaRecord.READ_KEYS),
            products=(1, PAIR_PRODUCTS.size),
            totals=(1, (SUBCHUNKS + 1) * CHANNELS_BYTES),  # and a row of ones
            own_scores=(1, VECTOR_BYTES),
            **_SOLVER,
        )

    @property
    def reverse_memory(self) -> SharedMemory:
        return SharedMemory(
            **dict.fromkeys(("q", "k", "written"), (1, TILE_BYTES)),
            tiles=(1, 3 * TILE_BYTES),
            **_SLICES,
            record=(1, KdaRecord.READ_KEYS),
            sums=(1, self._sums.size),
        )

    @property
    def gradient_memory(self) -> DeltaMemoryMap:
        memory = super().gradient_memory
        memory.overlay("state_gradient", GRADIENT_SUMS)
        return memory

    @property
    def _sums(self) -> DeltaMemoryMap:
        return DeltaMemoryMap(
            totals=SUBCHUNKS * CHANNELS_BYTES,
            vectors=ChunkRecord.BYTES - ChunkRecord.VECTORS,
            stash=GRADIENT_WARPS * STASH_BYTES,
        )
