"""Chooses KDA's config, and joins it to its program for the compiler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fa_linear import host
from fa_linear.delta.fused.variants import FusedKdaVariant, fuses
from fa_linear.delta.kda.config import DK, TUNING, KdaConfig
from fa_linear.delta.kernels.config import tuning_for
from fa_linear.delta.kernels.variants import DeltaVariant


def kda_variant_for(
    backward: bool, dtype: torch.dtype, dv: int, packed: bool, arch: str
) -> DeltaVariant:
    dv, tuning = host.padded_head_dim(dv), tuning_for(arch, DK)
    problem = (backward, host.dtype_names(dtype), DK, dv, packed)
    if fuses(tuning, DK, dv):
        return FusedKdaVariant(*problem, tuning)
    return KdaVariant(*problem, TUNING)


@dataclass(frozen=True)
class KdaVariant(KdaConfig, DeltaVariant):
    suite = "kda"

    @property
    def name(self) -> str:
        return super().name.replace("delta", "kda", 1)

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.delta.kda.programs import backward_program, forward_program

        return backward_program(self) if self.backward else forward_program(self)
