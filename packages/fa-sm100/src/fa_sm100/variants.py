"""What is compiled into each kernel, and the shared and tensor memory that it takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fa_sm100._toolkit.attention.features import Features
from fa_sm100._toolkit.attention.workspace import RowRecord
from fa_sm100._toolkit.primitives.shared_memory import (
    PANEL_COLUMNS,
    WORK_QUEUE,
    SharedMemory,
    tile_bytes,
)
from fa_sm100._toolkit.primitives.sizes import round_up

SHARED_MEMORY_LIMIT = 227 * 1024
LANES, COLUMNS = 128, 512  # of tensor memory. A product has a row for each lane.

_TMEM = {"tmem": (1, 16)}  # the ring of `tmem.TmemAllocation`
_SIGNAL = (1, 0)  # barriers for data that lives in tensor memory


class ColumnMap:
    """Named runs of tensor-memory columns, one after another."""

    def __init__(self, **widths: int) -> None:
        self.widths = widths
        self.starts: dict[str, int] = {}
        self.size = 0
        for name, width in widths.items():
            self.starts[name] = self.size
            self.size += round_up(width, 32)


def _in_panels(dim: int) -> int:
    """The manual describes a transposed operand in whole panels only, so products use those."""
    return round_up(dim, PANEL_COLUMNS)


@dataclass(frozen=True)
class Sm100ForwardVariant:
    features: Features
    rows: int  # one or two tiles of `LANES`
    keys: int
    stages: int
    q_stages: int

    @property
    def name(self) -> str:
        return f"forward-{self.features.name}-{self.rows}x{self.keys}"

    @property
    def tiles(self) -> int:
        return self.rows // LANES

    @property
    def registers(self) -> tuple[int, int]:
        """Of a thread that loads or issues products, and of one that does the softmax."""
        return (32, 112) if self.tiles == 2 else (72, 216)

    @property
    def memory(self) -> SharedMemory:
        return SharedMemory(
            q=(self.q_stages, tile_bytes(self.rows, self.features.head_dim)),
            **self.features.kv_rings(self.keys, self.stages),
            scores=(self.tiles, 0),
            probs=(self.tiles, 0),
            **WORK_QUEUE,
            **_TMEM,
        )

    @property
    def columns(self) -> ColumnMap:
        """The tiles take turns with one buffer of scores. Each has its own P and output."""
        own = {"probs": self.keys // 2, "output": _in_panels(self.features.head_dim_v)}
        by_tile = {f"{name}{tile}": own[name] for name in own for tile in range(self.tiles)}
        return ColumnMap(scores=self.keys, **by_tile)

    @property
    def fits(self) -> bool:
        return self.memory.size <= SHARED_MEMORY_LIMIT and self.columns.size <= COLUMNS

    def program(self, core: Any = None) -> tuple[Any, tuple[Any, ...]]:
        """`core` makes the tensor core that the kernel drives: by default, the real one."""
        from fa_sm100._toolkit.decode.prefill import forward_or_prefill_program
        from fa_sm100.forward import launch

        return forward_or_prefill_program(self, _driving(core, launch), starts_early=True)


@dataclass(frozen=True)
class Sm100BackwardVariant:
    features: Features
    deterministic: bool
    rows: int = 64
    keys: int = LANES
    stages: int = 4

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
        return f"backward-{self.features.name}{order}-{self.rows}x{self.keys}"

    @property
    def memory(self) -> SharedMemory:
        dim, dim_v = self.features.head_dim, self.features.head_dim_v
        return SharedMemory(
            # dQ's product always reads two panels from K on. Rows that come from V go unused.
            k=(1, tile_bytes(self.keys, dim)),
            v=(1, tile_bytes(self.keys, dim_v)),
            q=(self.stages, tile_bytes(self.rows, dim)),
            dout=(self.stages, tile_bytes(self.rows, dim_v)),
            dscores=(1, tile_bytes(self.rows, self.keys)),
            record=(self.stages, self.record.size),
            **dict.fromkeys(("scores", "dprobs", "probs", "dq"), _SIGNAL),
            **WORK_QUEUE,
            **_TMEM,
        )

    @property
    def columns(self) -> ColumnMap:
        return ColumnMap(
            dk=_in_panels(self.features.head_dim),
            dv=_in_panels(self.features.head_dim_v),
            **dict.fromkeys(("scores", "dprobs", "dq"), self.rows),
            **dict.fromkeys(("probs", "dscores"), self.rows // 2),
        )

    def program(self, core: Any = None) -> tuple[Any, tuple[Any, ...]]:
        from fa_sm100._toolkit.attention.backward_program import backward_program
        from fa_sm100.backward import launch

        return backward_program(self, _driving(core, launch))


def _driving(core: Any, launch: Any) -> Any:
    from fa_sm100.tcgen05 import TensorCore

    return lambda *arguments: launch((core or TensorCore)(), *arguments)
