"""What is compiled into the kernels, how they are tuned, and the shared memory that they take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fa_linear._toolkit.primitives.shared_memory import SharedMemory, tile_bytes
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    SLICE_BYTES,
    SUBCHUNKS,
    SUBTILE,
    TRIANGLE_BYTES,
    VECTOR_BYTES,
    ChunkCheckpoint,
    ChunkRecord,
    SystemLayout,
)

GRADIENT_WARPS = 2 * SUBCHUNKS
STASH_BYTES = 48  # for each warp


class DeltaTuning(NamedTuple):
    scan_warps: int  # each takes 16 value columns
    scan_stages: int  # 1 or 2, or with `warpgroups` 2 or more
    panel: int  # key columns that the gradient pass holds at once
    gradient_stages: int  # 2 or more
    warpgroups: bool = False  # whether to use wgmma and TMA. The scans then have 4 or 8 warps


# By padded dk.
TUNINGS = {
    64: DeltaTuning(scan_warps=4, scan_stages=2, panel=64, gradient_stages=4),
    128: DeltaTuning(scan_warps=4, scan_stages=2, panel=64, gradient_stages=4),
    256: DeltaTuning(scan_warps=4, scan_stages=1, panel=64, gradient_stages=4),
}
# Reading every slice once gains far more than the few spills of a whole panel cost.
HOPPER_TUNINGS = {
    64: DeltaTuning(scan_warps=4, scan_stages=3, panel=64, gradient_stages=4, warpgroups=True),
    128: DeltaTuning(scan_warps=8, scan_stages=3, panel=128, gradient_stages=8, warpgroups=True),
}


def tuning_for(arch: str, dk: int) -> DeltaTuning:
    return HOPPER_TUNINGS.get(dk, TUNINGS[dk]) if arch == "sm_90a" else TUNINGS[dk]


class DeltaMemoryMap:
    """Named buffers, placed in order. Swizzled tiles come first."""

    def __init__(self, **sizes: int) -> None:
        self.offsets: dict[str, int] = {}
        self.size = 0
        for name, size in sizes.items():
            self.offsets[name] = self.size
            self.size += size

    def overlay(self, name: str, other: DeltaMemoryMap) -> None:
        """Place more buffers from the start of this one on."""
        self.offsets |= {part: self.offsets[name] + at for part, at in other.offsets.items()}


@dataclass(frozen=True)
class DeltaConfig:
    """All launches of the forward, or of the backward."""

    backward: bool
    dtype: str
    dk: int
    dv: int
    packed: bool
    tuning: DeltaTuning

    permutes_columns = True  # see `value_column`
    overlaps_launches = False  # the scans are programmatic dependents of the kernels before

    @property
    def directions(self) -> int:
        """The backward scans the state forwards and its gradient in reverse."""
        return 2 if self.backward else 1

    @property
    def record_bytes(self) -> int:
        return ChunkRecord.BYTES

    @property
    def checkpoint(self) -> ChunkCheckpoint:
        return ChunkCheckpoint(self.dk)

    @property
    def scan_columns(self) -> int:
        return min(SUBTILE * self.tuning.scan_warps, self.dk, self.dv)

    @property
    def scan_threads(self) -> int:
        return 32 * (self.scan_columns // SUBTILE)

    @property
    def prepare_memory(self) -> DeltaMemoryMap:
        """The systems of two heads take the place of q and k."""
        return DeltaMemoryMap(
            operands=max(2 * tile_bytes(CHUNK, self.dk), 2 * SystemLayout.BYTES),
            products=4 * TRIANGLE_BYTES,
            key_norm=VECTOR_BYTES,
            query_norm=VECTOR_BYTES,
            gate=2 * VECTOR_BYTES,
            beta=2 * VECTOR_BYTES,
        )

    @property
    def scan_stage(self) -> DeltaMemoryMap:
        tile = tile_bytes(CHUNK, self.dk)
        values = {"values": tile_bytes(CHUNK, self.scan_columns)} if self.tuning.warpgroups else {}
        return DeltaMemoryMap(k=tile, q=tile, **values, record=ChunkRecord.SCAN_BYTES)

    @property
    def warpgroup_memory(self) -> SharedMemory:
        return SharedMemory(stages=(self.tuning.scan_stages, self.scan_stage.size))

    @property
    def scan_bytes(self) -> int:
        return (self.warpgroup_memory if self.tuning.warpgroups else self.scan_memory).size

    @property
    def scan_memory(self) -> DeltaMemoryMap:
        stages, warps = self.tuning.scan_stages, self.scan_columns // SUBTILE
        return DeltaMemoryMap(
            stages=stages * self.scan_stage.size,
            values=warps * SLICE_BYTES if stages == 1 else 0,
            stash=warps * STASH_BYTES,
        )

    @property
    def gradient_stages(self) -> int:
        return min(self.tuning.gradient_stages, self.dv // SUBTILE)

    @property
    def gradient_stage(self) -> DeltaMemoryMap:
        state = ChunkCheckpoint(self.tuning.panel).state_gradient
        slices = dict.fromkeys(("v_new", "dout", "dv"), SLICE_BYTES)
        return DeltaMemoryMap(state=state, state_gradient=state, **slices)

    @property
    def gradient_memory(self) -> DeltaMemoryMap:
        tile = tile_bytes(CHUNK, self.tuning.panel)
        return DeltaMemoryMap(
            k=tile,
            q=tile,
            stages=self.gradient_stages * self.gradient_stage.size,
            dscores=TRIANGLE_BYTES,
            dsystem=TRIANGLE_BYTES,
            vectors=ChunkRecord.BYTES - ChunkRecord.VECTORS,
            arriving=2 * VECTOR_BYTES,
            written=2 * VECTOR_BYTES,
            diagonal=2 * VECTOR_BYTES,
            leaving=SUBCHUNKS * VECTOR_BYTES,
            carried=4 * GRADIENT_WARPS,
            stash=GRADIENT_WARPS * STASH_BYTES,
        )

    @property
    def shared_bytes(self) -> int:
        """The most that any of the launches takes."""
        own = self.gradient_memory if self.backward else self.prepare_memory
        return max(own.size, self.scan_bytes)
