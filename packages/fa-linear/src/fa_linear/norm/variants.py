"""Chooses the norm's configs, and joins each to its program for the compiler."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from fa_linear.host import VECTOR_BYTES, ceil_div, dtype_names
from fa_linear.norm.config import WARP, NormConfig, stream_count
from fa_linear.streaming import tuning

_MOST_LANES = 512
_RING_BYTES = 96 * 1024  # which leaves room for the exchange within 99 KB


@dataclass(frozen=True)
class NormVariant(NormConfig):
    suite = "norm"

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
        fitting = _RING_BYTES // (threads * stream_count(direction) * vectors * VECTOR_BYTES)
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

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.norm import kernel

        return kernel.program(self)
