"""What is compiled into each kernel, and the shared and tensor memory that it takes."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from fa_sm100._toolkit.attention.features import Features
from fa_sm100._toolkit.attention.workspace import OCTET_BYTES, RowRecord
from fa_sm100._toolkit.primitives.shared_memory import (
    PANEL_COLUMNS,
    WORK_QUEUE,
    SharedMemory,
    tile_bytes,
)
from fa_sm100._toolkit.primitives.sizes import round_up

SHARED_MEMORY_LIMIT = 227 * 1024
LANES, COLUMNS = 128, 512  # of tensor memory. A product has a row for each lane.

# Each warp for dQ has a ring of pieces in shared memory: two octets of its 32 head dims.
DQ_WARPS, DQ_PIECES, DQ_PIECE_OCTETS = 4, 3, 2
DQ_PIECE_BYTES = DQ_PIECE_OCTETS * OCTET_BYTES // 2

_TMEM = {"tmem": (1, 16)}  # the ring of `tmem.TmemAllocation`
_SIGNAL = (1, 0)  # barriers for data that lives in tensor memory


class ColumnMap:
    """Named runs of tensor-memory columns. Those of one dictionary start at the same column."""

    def __init__(self, *overlaid: dict[str, int], **apart: int) -> None:
        self.widths: dict[str, int] = {}
        self.starts: dict[str, int] = {}
        self.size = 0
        for runs in (*({name: width} for name, width in apart.items()), *overlaid):
            self.widths |= runs
            self.starts |= dict.fromkeys(runs, self.size)
            self.size += round_up(max(runs.values()), 32)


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
        """Each tile has its own P and output, and its own scores if there is room."""
        return self._columns(1 if self.shares_scores else self.tiles)

    @property
    def shares_scores(self) -> bool:
        return self._columns(self.tiles).size > COLUMNS

    def _columns(self, score_buffers: int) -> ColumnMap:
        own = {"probs": self.keys // 2, "output": _in_panels(self.features.head_dim_v)}
        by_tile = {f"{name}{tile}": own[name] for name in own for tile in range(self.tiles)}
        return ColumnMap(**{f"scores{i}": self.keys for i in range(score_buffers)}, **by_tile)

    @property
    def fits(self) -> bool:
        return self.memory.size <= SHARED_MEMORY_LIMIT and self.columns.size <= COLUMNS

    def program(self, core: Any = None) -> tuple[Any, tuple[Any, ...]]:
        """`core` makes the tensor core that the kernel drives: by default, the real one."""
        from fa_sm100._toolkit.decode.prefill import forward_or_prefill_program
        from fa_sm100.forward import launch

        return forward_or_prefill_program(self, _driving(core, launch))


class Overlay(enum.IntEnum):
    """What takes the columns of a result that has been used. Each level includes the one before."""

    NONE = 0
    OPERANDS = 1  # P those of S, and dS those of dP
    DQ = 2  # and dQ those of dS


@dataclass(frozen=True)
class Sm100BackwardVariant:
    features: Features
    deterministic: bool
    rows: int
    q_stages: int
    dout_stages: int
    overlay: Overlay = Overlay.NONE
    two_passes: bool = False  # dV first, and then dK in its columns
    keys: int = LANES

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
        passes = "-2pass" if self.two_passes else ""
        return f"backward-{self.features.name}{order}-{self.rows}x{self.keys}{passes}"

    @property
    def dq_products(self) -> int:
        """The transposed dQ has a lane for each head dim."""
        return round_up(self.features.head_dim, LANES) // LANES

    @property
    def registers(self) -> tuple[int, int, int]:
        """Of a thread that loads or issues products, of one for P and dS, and of one for dQ."""
        return (56, 144, 168) if self.dq_products * self.rows > 64 else (56, 176, 104)

    @property
    def memory(self) -> SharedMemory:
        dim, dim_v = self.features.head_dim, self.features.head_dim_v
        return SharedMemory(
            # dQ's products read panels in pairs. Rows that come from V go unused.
            k=(1, tile_bytes(self.keys, dim)),
            v=(1, tile_bytes(self.keys, dim_v)),
            q=(self.q_stages, tile_bytes(self.rows, dim)),
            dout=(self.dout_stages, tile_bytes(self.rows, dim_v)),
            dscores=(1, tile_bytes(self.rows, self.keys)),
            staged_dq=(1, DQ_WARPS * DQ_PIECES * DQ_PIECE_BYTES),
            record=(self.q_stages, self.record.size),
            **dict.fromkeys(("scores", "dprobs", "probs", "dq"), _SIGNAL),
            **WORK_QUEUE,
            **_TMEM,
        )

    @property
    def columns(self) -> ColumnMap:
        dk = {"dk": _in_panels(self.features.head_dim)}
        dv = {"dv": _in_panels(self.features.head_dim_v)}
        scores, dprobs = {"scores": self.rows}, {"dprobs": self.rows}
        probs, dscores = {"probs": self.rows // 2}, {"dscores": self.rows // 2}
        dq = {"dq": self.dq_products * self.rows}
        streaming = {
            Overlay.NONE: (scores, dprobs, dq, probs, dscores),
            Overlay.OPERANDS: (scores | probs, dprobs | dscores, dq),
            Overlay.DQ: (scores | probs, dprobs | dscores | dq),
        }
        return ColumnMap(*([dk | dv] if self.two_passes else [dk, dv]), *streaming[self.overlay])

    @property
    def fits(self) -> bool:
        in_memory = self.memory.size <= SHARED_MEMORY_LIMIT and self.columns.size <= COLUMNS
        return in_memory and self.dq_products * self.rows <= 128  # a dQ warp's registers

    def program(self, core: Any = None) -> tuple[Any, tuple[Any, ...]]:
        from fa_sm100._toolkit.attention.backward_program import backward_program
        from fa_sm100.backward import launch

        return backward_program(self, _driving(core, launch))


def _driving(core: Any, launch: Any) -> Any:
    from fa_sm100.tcgen05 import TensorCore

    return lambda *arguments: launch((core or TensorCore)(), *arguments)
