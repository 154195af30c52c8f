"""Joins the fused configs to their programs, for the compiler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fa_linear.delta.fused import schedule
from fa_linear.delta.fused.config import DIM, FusedConfig, FusedKdaConfig
from fa_linear.delta.fused.schedule import ChunkCosts
from fa_linear.delta.kernels.config import DeltaTuning
from fa_linear.delta.kernels.variants import DeltaSchedule, DeltaSizes, DeltaVariant


def fuses(tuning: DeltaTuning, dk: int, dv: int) -> bool:
    return tuning.warpgroups and dk == dv == DIM


@dataclass(frozen=True)
class FusedVariant(FusedConfig, DeltaVariant):
    costs = (ChunkCosts(1.4, 2.6), ChunkCosts(1.7, 10.7))  # forward and backward

    @property
    def name(self) -> str:
        return f"{super().name}-fused"

    def schedule(self, sizes: DeltaSizes) -> DeltaSchedule:
        costs = (self.directions, self.costs[self.backward])
        spacing = schedule.split_spacing(sizes, *costs)
        if self.packed and self.backward:
            spacing = schedule.refined(spacing, sizes)
        if self.packed:  # its uneven blocks would end late with the solving scan's longer steps
            return DeltaSchedule(spacing, schedule.longest_unsplit(spacing, *costs))
        solves = spacing == sizes.chunks and schedule.fills_the_pipelines(sizes)
        return DeltaSchedule(spacing, scan_solves=solves)

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.delta.fused.programs import delta_backward, delta_forward

        return delta_backward(self) if self.backward else delta_forward(self)


@dataclass(frozen=True)
class FusedKdaVariant(FusedKdaConfig, FusedVariant):
    suite = "kda"
    costs = (ChunkCosts(6.3, 6.5), ChunkCosts(6.5, 25))

    @property
    def name(self) -> str:
        return super().name.replace("delta", "kda", 1)

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.delta.fused.programs import kda_backward, kda_forward

        return kda_backward(self) if self.backward else kda_forward(self)
