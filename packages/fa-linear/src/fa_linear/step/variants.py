"""Chooses the steps' configs, and joins each to its program for the compiler."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from fa_linear.host import dtype_names, padded_head_dim
from fa_linear.step.config import DeltaStepConfig, DeltaStepsConfig
from fa_linear.streaming import tuning


@dataclass(frozen=True)
class DeltaStepVariant(DeltaStepConfig):
    suite = "steps"

    @staticmethod
    @functools.cache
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


@dataclass(frozen=True)
class DeltaStepsVariant(DeltaStepsConfig):
    suite = "delta-steps"

    @staticmethod
    @functools.cache
    def choose(
        dtypes: tuple[torch.dtype, torch.dtype, torch.dtype, torch.dtype],
        dk: int,
        is_kda: bool,
        layout: str,
    ) -> DeltaStepsVariant:
        """`dtypes` are those of q, g, beta and the state."""
        padded = padded_head_dim(dk)
        layout = layout if dk == padded else "any"
        block = tuning.DELTA_STEPS[layout != "values" or dtypes[0] == torch.float32]
        return DeltaStepsVariant(*dtypes, padded, is_kda, layout, block)

    @property
    def name(self) -> str:
        dtypes = dtype_names(self.dtype, self.g_dtype, self.beta_dtype, self.state_dtype)
        return f"{'kda' if self.is_kda else 'delta'}-steps-{dtypes}-{self.dk}-{self.layout}"

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.step import several_tokens

        return several_tokens.program(self)
