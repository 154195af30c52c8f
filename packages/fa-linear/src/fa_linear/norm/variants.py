"""What is compiled into the norm's kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from fa_linear.streaming import tuning
from fa_linear.streaming.host import VECTOR_BYTES, ceil_div, dtype_names
from fa_linear.streaming.tuning import StreamingTuning

WARP = 32

_MOST_LANES = 512
_RING_BYTES = 96 * 1024  # which leaves room for the exchange within 99 KB


@dataclass(frozen=True)
class NormVariant:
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

    @staticmethod
    def choose(
        direction: str, dtype: torch.dtype, weight_dtype: torch.dtype, activation: str, width: int
    ) -> tuple[NormVariant, ...]:
        """The kernels to launch, in order."""
        needed = ceil_div(width * dtype.itemsize, VECTOR_BYTES)
        vectors = 1 if needed <= WARP else 2
        lanes = 1 << (ceil_div(needed, vectors) - 1).bit_length()
        phases = ("whole",) if lanes <= _MOST_LANES else ("sums", "apply")
        lanes = min(lanes, _MOST_LANES)
        block = tuning.NORM[direction, vectors]
        threads = max(block.threads, lanes)
        fitting = _RING_BYTES // (threads * _streams(direction) * vectors * VECTOR_BYTES)
        block = replace(block, threads=threads, stages=min(block.stages, fitting))
        return tuple(
            NormVariant(direction, dtype, weight_dtype, activation, lanes, vectors, phase, block)
            for phase in phases
        )

    @property
    def name(self) -> str:
        features = f"{dtype_names(self.dtype, self.weight_dtype)}-{self.activation}"
        shape = f"{self.lanes}x{self.vectors}-{self.phase}"
        return f"norm-{self.direction}-{features}-{shape}-{self.tuning.name}"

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
        return _streams(self.direction) * self.vectors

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

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.norm import kernel

        return kernel.program(self)


def _streams(direction: str) -> int:
    """x and the gate, and in the backward the output's gradient."""
    return 2 if direction == "forward" else 3
