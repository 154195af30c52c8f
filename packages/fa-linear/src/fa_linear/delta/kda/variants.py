"""Joins KDA's config to its program for the compiler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fa_linear.delta.kda.config import KdaConfig
from fa_linear.delta.kernels.variants import DeltaVariant


@dataclass(frozen=True)
class KdaVariant(KdaConfig, DeltaVariant):
    suite = "kda"

    @property
    def name(self) -> str:
        return super().name.replace("delta", "kda", 1)

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_linear.delta.kda.programs import backward_program, forward_program

        return backward_program(self) if self.backward else forward_program(self)
