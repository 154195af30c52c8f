"""What is compiled into the norm's kernel."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fa_linear.host import VECTOR_BYTES
from fa_linear.streaming.tuning import StreamingTuning

WARP = 32


@dataclass(frozen=True)
class NormConfig:
    """`lanes` threads hold a row, `vectors` 16-byte vectors each.

    A row wider than that is split into segments, and takes two launches: the phase "sums" writes
    each segment's sums, and "apply" reads their totals. Otherwise the phase is "whole".
    """

    direction: str
    dtype: torch.dtype
    weight_dtype: torch.dtype
    activation: str
    lanes: int
    vectors: int
    phase: str
    tuning: StreamingTuning

    @property
    def vector_length(self) -> int:
        return VECTOR_BYTES // self.dtype.itemsize

    @property
    def segment(self) -> int:
        return self.lanes * self.vectors * self.vector_length

    @property
    def rows_at_once(self) -> int:
        return self.tuning.threads // self.lanes

    @property
    def slots(self) -> int:
        return stream_count(self.direction) * self.vectors

    @property
    def sums(self) -> int:
        """How many sums a row has: of x squared, and in the backward of x times its gradient."""
        return 1 if self.direction == "forward" else 2

    @property
    def ring_bytes(self) -> int:
        return self.tuning.stages * self.slots * self.tuning.threads * VECTOR_BYTES

    @property
    def exchange_bytes(self) -> int:
        """Of one of the two buffers through which the warps of a row add their sums."""
        return 4 * self.sums * (self.tuning.threads // WARP) if self.lanes > WARP else 0

    @property
    def shared_bytes(self) -> int:
        return self.ring_bytes + 2 * self.exchange_bytes


def stream_count(direction: str) -> int:
    """x and the gate, and in the backward the output's gradient."""
    return 2 if direction == "forward" else 3
