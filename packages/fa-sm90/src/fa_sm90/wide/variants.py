"""What is compiled into the wide forward, and the shared memory that it takes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from fa_core.backend import Problem
from fa_sm90._toolkit.attention.backend import MAX_HEAD_DIM
from fa_sm90._toolkit.decode.plan import KvCacheVariant
from fa_sm90._toolkit.decode.split_kv import ROWS
from fa_sm90._toolkit.primitives.shared_memory import (
    PANEL_COLUMNS,
    SharedMemory,
    panel_count,
    tile_bytes,
)
from fa_sm90._toolkit.wide.tiles import forward_features
from fa_sm90.variants import SHARED_MEMORY_LIMIT

KEYS = 64
PROBS_BYTES = 2 * ROWS * KEYS
_FACTORS_BYTES = 8 * 128  # two floats for each thread of a warpgroup
_PART_COLUMNS = 256


class Part(NamedTuple):
    """Some columns of a tile of keys or values. Each has a ring, and is used when it arrives."""

    of_values: bool  # whether it comes from v
    first: int
    end: int
    is_accumulated: bool  # whether it holds values, which one warpgroup takes

    @property
    def name(self) -> str:
        return f"{'kv'[self.of_values]}{self.first}"

    @property
    def columns(self) -> int:
        return self.end - self.first


@dataclass(frozen=True)
class Sm90WideVariant(KvCacheVariant):
    # Of a thread of the producer, of the scorer, and of each of the two accumulators.
    registers: tuple[int, int, int] = (40, 120, 176)

    @property
    def name(self) -> str:
        return f"wide-forward-{self.features.name}-{ROWS}x{self.keys}-wgmma-{self.stages}stage"

    @property
    def parts(self) -> list[Part]:
        """In the order of their use. Latent keys begin with the part that is free first."""
        dim, dim_v = self.features.head_dim, self.features.head_dim_v
        panels = panel_count(dim_v)
        middle, end = -(-panels // 2) * PANEL_COLUMNS, panels * PANEL_COLUMNS
        if self.features.latent:
            rest = [Part(False, end, dim, False)] if dim > end else []
            return [*rest, Part(False, 0, middle, True), Part(False, middle, min(end, dim), True)]
        firsts = range(0, dim, _PART_COLUMNS)
        keys = [Part(False, first, min(first + _PART_COLUMNS, dim), False) for first in firsts]
        return [*keys, Part(True, 0, middle, True), Part(True, middle, dim_v, True)]

    @property
    def scored(self) -> list[Part]:
        return [part for part in self.parts if not part.of_values]

    @property
    def accumulated(self) -> list[Part]:
        return [part for part in self.parts if part.is_accumulated]

    @functools.cached_property
    def memory(self) -> SharedMemory:
        return SharedMemory(
            q=(1, tile_bytes(ROWS, self.features.head_dim)),
            **{x.name: (self.stages, tile_bytes(self.keys, x.columns)) for x in self.parts},
            handover=(1, PROBS_BYTES + _FACTORS_BYTES),
            items=(2, 16),
        )

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from fa_sm90._toolkit.decode.program import kv_cache_program
        from fa_sm90.wide.forward import launch

        return kv_cache_program(self, launch)


def wide_forward_variant(problem: Problem) -> Sm90WideVariant | None:
    """None for heads that are too narrow to keep two accumulators busy."""
    features = forward_features(problem)
    is_narrow = max(features.head_dim, features.head_dim_v) <= MAX_HEAD_DIM
    if is_narrow or features.head_dim_v <= PANEL_COLUMNS:
        return None
    variants = (Sm90WideVariant(features, True, False, KEYS, stages) for stages in (3, 2, 1))
    return next(x for x in variants if x.memory.size <= SHARED_MEMORY_LIMIT)
