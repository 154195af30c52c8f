"""What is compiled into the conv kernels."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fa_linear.streaming.tuning import StreamingTuning


@dataclass(frozen=True)
class ConvConfig:
    direction: str
    dtype: torch.dtype
    weight_dtype: torch.dtype  # and the bias's
    width: int
    activation: str | None
    tuning: StreamingTuning
    channels: int
    unroll: int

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


@dataclass(frozen=True)
class ConvStepConfig:
    dtype: torch.dtype
    state_dtype: torch.dtype
    weight_dtype: torch.dtype
    width: int
    activation: str | None

    shared_bytes = 0


@dataclass(frozen=True)
class ConvVectorStepConfig(ConvStepConfig):
    length: int  # of the state
    by_token: bool  # whether its channels are contiguous, or else all of a slot, channel by channel
    channels: int = 4  # of a thread
    threads: int = 256


@dataclass(frozen=True)
class ConvStepsConfig(ConvStepConfig):
    channels: int  # of a thread. More than one need x and the state with aligned runs of channels
