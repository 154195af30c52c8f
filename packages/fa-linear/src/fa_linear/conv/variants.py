"""What is compiled into the conv kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fa_linear.streaming import tuning
from fa_linear.streaming.host import VECTOR_BYTES, dtype_names
from fa_linear.streaming.tuning import StreamingTuning

MAX_WIDTH = 8

_TUNED_WIDTH = 4


@dataclass(frozen=True)
class ConvVariant:
    direction: str
    dtype: torch.dtype
    weight_dtype: torch.dtype  # and the bias's
    width: int
    activation: str | None
    tuning: StreamingTuning
    channels: int
    unroll: int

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

    @property
    def history(self) -> int:
        """How many earlier rows an output depends on."""
        return self.width - 1

    @property
    def streams(self) -> int:
        """The backward reads the output's gradient beside x."""
        return 1 if self.direction == "forward" else 2

    @property
    def shared_bytes(self) -> int:
        row_bytes = self.tuning.threads * self.channels * self.dtype.itemsize
        return self.tuning.stages * self.streams * row_bytes

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.conv import backward, forward

        return (forward if self.direction == "forward" else backward).program(self)


@dataclass(frozen=True)
class ConvStepVariant:
    dtype: torch.dtype
    state_dtype: torch.dtype
    weight_dtype: torch.dtype
    width: int
    activation: str | None

    shared_bytes = 0

    @property
    def name(self) -> str:
        dtypes = dtype_names(self.dtype, self.state_dtype, self.weight_dtype)
        return f"conv-step-{dtypes}-width{self.width}-{self.activation or 'linear'}"

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.conv import step

        return step.program(self)
