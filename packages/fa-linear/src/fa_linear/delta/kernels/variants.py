"""Joins a config of the delta rule to its program, for the compiler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from fa_linear.delta.kernels.config import DeltaConfig
from fa_linear.delta.kernels.splits import split_spacing


class DeltaSizes(NamedTuple):
    chunks: int
    batch: int
    v_heads: int
    multiprocessors: int


class DeltaSchedule(NamedTuple):
    """`DeltaProblem` explains these."""

    split_spacing: int
    longest_unsplit: int = 0
    scan_solves: bool = False


@dataclass(frozen=True)
class DeltaVariant(DeltaConfig):
    @property
    def suite(self) -> str:
        return "wide-delta" if self.dk > 128 else "delta"

    @property
    def name(self) -> str:
        direction = "backward" if self.backward else "forward"
        packing = "-packed" if self.packed else ""
        return f"delta-{direction}-{self.dtype}-{self.dk}x{self.dv}{packing}"

    def schedule(self, sizes: DeltaSizes) -> DeltaSchedule:
        chunks, batch, v_heads, multiprocessors = sizes
        return DeltaSchedule(split_spacing(self, chunks, batch, v_heads, multiprocessors))

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.delta.kernels.programs import backward_program, forward_program

        return backward_program(self) if self.backward else forward_program(self)
