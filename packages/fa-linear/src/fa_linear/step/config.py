"""What is compiled into the steps' kernels."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fa_linear.host import ceil_div
from fa_linear.streaming.tuning import StreamingTuning

SQUARE = 4  # rows and columns of a state that a thread moves as vectors
THREAD_ROWS = 16


@dataclass(frozen=True)
class DeltaStepConfig:
    """A block holds all `dk` rows of some columns of one state, as `groups` by `lanes` threads."""

    dtype: torch.dtype
    g_dtype: torch.dtype
    beta_dtype: torch.dtype
    dk: int
    vectorised: bool  # the state's rows are contiguous, aligned and a multiple of 4 long
    lanes: int
    rows: int  # of a thread
    resident_threads: int

    @property
    def columns(self) -> int:
        """Of a thread."""
        return 4 if self.vectorised else 1

    @property
    def groups(self) -> int:
        return ceil_div(self.dk, self.rows)

    @property
    def threads(self) -> int:
        return self.groups * self.lanes

    @property
    def tuning(self) -> StreamingTuning:
        return StreamingTuning(self.threads, self.resident_threads, stages=1)

    @property
    def vector_bytes(self) -> int:
        """Of q or k in shared memory, as fp32 with zeros up to a whole group."""
        return 4 * self.groups * self.rows

    @property
    def partial_bytes(self) -> int:
        """Of a group's parts of Sᵀk and Sᵀq, and of the four products of k and q."""
        return 4 * (2 * self.lanes * self.columns + 4)

    @property
    def shared_bytes(self) -> int:
        return 2 * self.vector_bytes + self.groups * self.partial_bytes


@dataclass(frozen=True)
class DeltaStepsConfig:
    """A warp holds all `dk` rows of some columns of one state."""

    dtype: torch.dtype
    g_dtype: torch.dtype
    beta_dtype: torch.dtype
    state_dtype: torch.dtype
    dk: int  # padded to 64, 128 or 256
    is_kda: bool
    layout: str  # the state's contiguous and aligned axis: "values", "keys" or, for neither, "any"
    tuning: StreamingTuning

    shared_bytes = 0

    @property
    def prefetches_inputs(self) -> bool:
        """Not for an fp32 pool by rows: it gains nothing there, and spills on Blackwell."""
        return self.layout != "values" or self.state_dtype != torch.float32

    @property
    def row_lanes(self) -> int:
        return self.dk // THREAD_ROWS

    @property
    def column_lanes(self) -> int:
        return 32 // self.row_lanes

    @property
    def warp_columns(self) -> int:
        return SQUARE * self.column_lanes

    @property
    def block_columns(self) -> int:
        return self.warp_columns * self.tuning.threads // 32
