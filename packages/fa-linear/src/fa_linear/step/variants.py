"""What is compiled into the step's kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fa_linear.streaming import tuning
from fa_linear.streaming.host import ceil_div, dtype_names
from fa_linear.streaming.tuning import StreamingTuning

MAX_DIM = 256


@dataclass(frozen=True)
class DeltaStepVariant:
    """A block holds all `dk` rows of some columns of one state, as `groups` by `lanes` threads."""

    dtype: torch.dtype
    g_dtype: torch.dtype
    beta_dtype: torch.dtype
    dk: int
    vectorised: bool  # the state's rows are contiguous, aligned and a multiple of 4 long
    lanes: int
    rows: int  # of a thread
    resident_threads: int

    @staticmethod
    def choose(
        dtypes: tuple[torch.dtype, torch.dtype, torch.dtype], dk: int, vectorised: bool
    ) -> DeltaStepVariant:
        lanes, rows, resident_threads = tuning.DELTA_STEP
        return DeltaStepVariant(*dtypes, dk, vectorised, lanes, rows, resident_threads)

    @property
    def name(self) -> str:
        dtypes = dtype_names(self.dtype, self.g_dtype, self.beta_dtype)
        return f"delta-step-{dtypes}-{self.dk}-{self.lanes}x{self.rows}x{self.columns}"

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

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.step import kernel

        return kernel.program(self)
