"""Chooses the conv's configs, and joins each to its program for the compiler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fa_linear.conv.config import ConvConfig, ConvStepConfig, ConvStepsConfig, ConvVectorStepConfig
from fa_linear.host import VECTOR_BYTES, dtype_names
from fa_linear.streaming import tuning

MAX_WIDTH = 8
_TUNED_WIDTH = 4


@dataclass(frozen=True)
class ConvVariant(ConvConfig):
    suite = "conv"

    @staticmethod
    def choose(
        direction: str,
        dtype: torch.dtype,
        weight_dtype: torch.dtype,
        width: int,
        activation: str | None,
    ) -> ConvVariant:
        block, channels, unroll, _ = tuning.CONV[direction]
        channels = min(channels, VECTOR_BYTES // dtype.itemsize)
        if width > _TUNED_WIDTH:  # up to twice the registers for each channel
            channels, unroll = min(channels, 4), 1
        return ConvVariant(
            direction, dtype, weight_dtype, width, activation, block, channels, unroll
        )

    @property
    def name(self) -> str:
        dtypes = dtype_names(self.dtype, self.weight_dtype)
        features = f"width{self.width}-{self.activation or 'linear'}"
        return f"conv-{self.direction}-{dtypes}-{features}-{self.channels}x{self.tuning.name}"

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.conv import backward, forward

        return (forward if self.direction == "forward" else backward).program(self)


@dataclass(frozen=True)
class ConvStepVariant(ConvStepConfig):
    suite = "steps"

    @property
    def name(self) -> str:
        dtypes = dtype_names(self.dtype, self.state_dtype, self.weight_dtype)
        return f"conv-step-{dtypes}-width{self.width}-{self.activation or 'linear'}"

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.conv import step

        return step.program(self)


@dataclass(frozen=True)
class ConvVectorStepVariant(ConvVectorStepConfig, ConvStepVariant):
    @property
    def name(self) -> str:
        return f"{super().name}-{self.length}-by-{'token' if self.by_token else 'channel'}"

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.conv import vector_step

        return vector_step.program(self)


@dataclass(frozen=True)
class ConvStepsVariant(ConvStepsConfig):
    suite = "conv-steps"

    @staticmethod
    def choose(
        dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
        width: int,
        activation: str | None,
        vectorised: bool,
    ) -> ConvStepsVariant:
        """`dtypes` are those of x, the state and the weight."""
        channels = 1 if not vectorised else 8 if width <= _TUNED_WIDTH else 4
        return ConvStepsVariant(*dtypes, width, activation, channels)

    @property
    def name(self) -> str:
        dtypes = dtype_names(self.dtype, self.state_dtype, self.weight_dtype)
        features = f"width{self.width}-{self.activation or 'linear'}"
        return f"conv-steps-{dtypes}-{features}-{self.channels}"

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.conv import several_tokens

        return several_tokens.program(self)
