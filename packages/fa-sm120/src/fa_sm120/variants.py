"""What is compiled into each kernel, and the shared memory that it takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fa_sm120._toolkit.attention.features import Features
from fa_sm120._toolkit.attention.workspace import RowRecord
from fa_sm120._toolkit.primitives.shared_memory import SharedMemory, tile_bytes

SHARED_MEMORY_LIMIT = 99 * 1024
WARPS = 8
THREADS = 32 * WARPS


@dataclass(frozen=True)
class Sm120ForwardVariant:
    features: Features
    tma: bool  # or cp.async
    keys: int
    stages: int
    blocks: int  # that should fit the registers of one multiprocessor
    interleaves: bool  # the exponentials with the product PV, which takes spare registers

    @property
    def name(self) -> str:
        config = f"{'tma' if self.tma else 'cp.async'}-{self.stages}stage"
        return f"forward-{self.features.name}-{self.rows}x{self.keys}-{config}"

    @property
    def rows(self) -> int:
        return 16 * WARPS

    @property
    def memory(self) -> SharedMemory:
        return SharedMemory(**self.features.kv_rings(self.keys, self.stages))

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_sm120._toolkit.decode.prefill import forward_or_prefill_program
        from fa_sm120.forward import launch

        return forward_or_prefill_program(self, launch, persistent=False)


@dataclass(frozen=True)
class Sm120BackwardVariant:
    features: Features
    deterministic: bool
    floats_at_once: int  # in an atomic addition to dQ
    rows: int
    keys: int  # 128: each warp takes 16. 64: four warps accumulate dV and four dK.
    stages: int  # of q
    dout_stages: int  # with two, dS has two as well, and a step has one barrier
    rows_at_once: int  # whose scores a warp holds in registers
    keeps_k: bool  # in registers. With 128 keys, also its transpose for dQ

    def __post_init__(self) -> None:
        if self.dout_stages > self.stages:
            raise ValueError("with one barrier a step, q needs two stages like dout")

    @property
    def record(self) -> RowRecord:
        return RowRecord(self.rows, modified=self.features.modified)

    @property
    def sums_dq(self) -> bool:
        return True

    @property
    def dq_variant(self) -> None:
        return None

    @property
    def name(self) -> str:
        order = "-deterministic" if self.deterministic else ""
        config = f"cp.async-{self.stages}stage"
        return f"backward-{self.features.name}{order}-{self.rows}x{self.keys}-{config}"

    @property
    def splits_keys(self) -> bool:
        return self.keys == 16 * WARPS

    @property
    def memory(self) -> SharedMemory:
        dim, dim_v = self.features.head_dim, self.features.head_dim_v
        return SharedMemory(
            k=(1, tile_bytes(self.keys, dim)),
            q=(self.stages, tile_bytes(self.rows, dim)),
            dout=(self.dout_stages, tile_bytes(self.rows, dim_v)),
            dscores=(self.dout_stages, tile_bytes(self.keys, self.rows)),
            scaled_probs=(0 if self.splits_keys else 1, 4 * self.rows * self.keys),
            record=(self.stages, self.record.size),
            number=(1, 16),
        )

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_sm120._toolkit.attention.backward_program import backward_program
        from fa_sm120.backward import launch

        return backward_program(self, launch, floats_at_once=self.floats_at_once)
