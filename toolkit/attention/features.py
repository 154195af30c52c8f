"""The part of a problem that every attention kernel has compiled in."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fa_core.backend import Problem

from ..primitives.layout import DIM_MULTIPLE
from ..primitives.shared_memory import panel_count, tile_bytes
from ..primitives.sizes import round_up


@dataclass(frozen=True)
class Features:
    dtype: str
    head_dim: int
    head_dim_v: int
    packed: bool
    key_range: bool
    softcap: bool
    sinks: bool
    bias: str = ""  # its dtype
    alibi: bool = False
    dropout: bool = False
    dbias: bool = False

    @staticmethod
    def of(problem: Problem) -> Features:
        return Features(
            _name(problem.dtype),
            round_up(problem.head_dim, DIM_MULTIPLE),
            round_up(problem.head_dim_v, DIM_MULTIPLE),
            problem.has("packed"),
            problem.has("key_range"),
            problem.has("softcap"),
            problem.has("sinks"),
            "" if problem.bias_dtype is None else _name(problem.bias_dtype),
            problem.has("alibi"),
            problem.has("dropout"),
            problem.has("bias_grad"),
        )

    @property
    def modified(self) -> bool:
        return bool(self.bias) or self.alibi or self.dropout

    @property
    def panels(self) -> int:
        """Of the larger head dim. Tile tables are indexed by it."""
        return panel_count(max(self.head_dim, self.head_dim_v))

    def kv_rings(self, keys: int, stages: int) -> dict[str, tuple[int, int]]:
        """For the `SharedMemory` of a kernel that streams tiles of K and V."""
        dims = {"k": self.head_dim, "v": self.head_dim_v}
        return {name: (stages, tile_bytes(keys, dim)) for name, dim in dims.items()}

    @property
    def name(self) -> str:
        switches = [name for name, value in vars(self).items() if value is True]
        switches += [f"{self.bias}_bias"] if self.bias else []
        return "-".join([self.dtype, f"d{self.head_dim}", f"v{self.head_dim_v}", *switches])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
