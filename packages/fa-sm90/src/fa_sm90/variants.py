"""What is compiled into each kernel, and the shared memory that it takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fa_core.kernels.features import Features
from fa_core.kernels.shared_memory import WORK_QUEUE, SharedMemory, panel_count, tile_bytes
from fa_core.kernels.workspace import OCTET_BYTES, OCTET_ROWS, RowRecord

SHARED_MEMORY_LIMIT = 227 * 1024


@dataclass(frozen=True)
class ForwardVariant:
    features: Features
    rows: int  # 64 for each warpgroup that computes
    keys: int
    stages: int = 2
    q_stages: int = 1

    @property
    def name(self) -> str:
        return f"forward-{self.features.name}-{self.rows}x{self.keys}"

    @property
    def warpgroups(self) -> int:
        return self.rows // 64

    @property
    def registers(self) -> tuple[int, int]:
        """Of a copying and of a computing thread."""
        return (24, 240) if self.warpgroups == 2 else (32, 160)

    @property
    def memory(self) -> SharedMemory:
        dim, dim_v = self.features.head_dim, self.features.head_dim_v
        return SharedMemory(
            q=(self.q_stages, tile_bytes(self.rows, dim)),
            k=(self.stages, tile_bytes(self.keys, dim)),
            v=(self.stages, tile_bytes(self.keys, dim_v)),
            seen=(1, 16 * 32 * (1 + self.warpgroups)),  # for `Rows.parked`: 32 quads a warpgroup
            **WORK_QUEUE,
        )

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_core.device.forward_pass import forward_program
        from fa_sm90.forward import launch

        return forward_program(self, launch, starts_early=True)


@dataclass(frozen=True)
class BackwardVariant:
    features: Features
    rows: int
    keys: int  # 128: each warpgroup takes 64. 64: one accumulates dV and the other dK.
    deterministic: bool = False
    q_stages: int = 2
    dout_stages: int = 2
    dq_stages: int = 1

    @property
    def name(self) -> str:
        order = "-deterministic" if self.deterministic else ""
        return f"backward-{self.features.name}{order}-{self.rows}x{self.keys}"

    @property
    def splits_keys(self) -> bool:
        return self.keys == 128

    @property
    def registers(self) -> tuple[int, int]:
        """Of a copying and of a computing thread. Two buffers of dQ take more to address."""
        return (40, 232) if self.dq_stages == 2 else (24, 240)

    @property
    def reads_ahead(self) -> bool:
        """Whether there are registers to hold the rows' lse and delta before their use."""
        return self.rows <= 64 and not self.features.modified

    @property
    def dq_rows(self) -> int:
        """A block of dQ is one panel; where there is only one, the warpgroups halve its rows."""
        return self.rows // 2 if panel_count(self.features.head_dim) == 1 else self.rows

    def dq_blocks(self, warpgroup: Any) -> list[tuple[Any, Any]]:
        """The panel and first row of each block of dQ that a warpgroup computes."""
        panels = panel_count(self.features.head_dim)
        if panels == 1:
            return [(0, warpgroup * self.dq_rows)]
        if panels == 2:
            return [(warpgroup, 0)]
        return [(panel, 0) for panel in range(warpgroup, panels, 2)]

    @property
    def memory(self) -> SharedMemory:
        dim, dim_v = self.features.head_dim, self.features.head_dim_v
        return SharedMemory(
            k=(1, tile_bytes(self.keys, dim)),
            v=(1, tile_bytes(self.keys, dim_v)),
            q=(self.q_stages, tile_bytes(self.rows, dim)),
            dout=(self.dout_stages, tile_bytes(self.rows, dim_v)),
            dscores=(2, tile_bytes(self.rows, self.keys)),
            dq=(2 * self.dq_stages, self.dq_rows // OCTET_ROWS * OCTET_BYTES),
            slopes=(0 if self.splits_keys else 1, 4 * self.rows * self.keys),
            record=(self.q_stages, RowRecord(self.rows).size),
            **WORK_QUEUE,
        )

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_core.device.backward_pass import backward_program
        from fa_sm90.backward import launch

        return backward_program(self, launch, deterministic=self.deterministic)
