"""Chooses the step's config, and joins it to its program for the compiler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fa_linear.host import dtype_names
from fa_linear.step.config import DeltaStepConfig
from fa_linear.streaming import tuning


@dataclass(frozen=True)
class DeltaStepVariant(DeltaStepConfig):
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

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.step import kernel

        return kernel.program(self)
