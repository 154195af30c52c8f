"""Chooses KDA's config, and joins it to its program for the compiler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fa_linear import host
from fa_linear.delta.kda.config import DK, TUNING, KdaConfig
from fa_linear.delta.kernels.variants import DeltaVariant


@dataclass(frozen=True)
class KdaVariant(KdaConfig, DeltaVariant):
    suite = "kda"

    @staticmethod
    def choose(backward: bool, dtype: torch.dtype, dv: int, packed: bool) -> KdaVariant:
        """Every target has the same one, so a run on one GPU says much about the others."""
        dv = host.padded_head_dim(dv)
        return KdaVariant(backward, host.dtype_names(dtype), DK, dv, packed, TUNING)

    @property
    def name(self) -> str:
        return super().name.replace("delta", "kda", 1)

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.delta.kda.programs import backward_program, forward_program

        return backward_program(self) if self.backward else forward_program(self)
