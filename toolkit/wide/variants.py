"""What is compiled into the portable kernels, and the shared memory that they take."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from fa_core.backend import Call, Variant

from ..attention.features import Features
from ..decode.plan import KvCacheVariant
from ..decode.split_kv import ROWS
from ..primitives.shared_memory import SharedMemory, tile_bytes

WARPS = 8
THREADS = 32 * WARPS
SHARED_MEMORY_LIMIT = 99 * 1024

KEPT_ROWS, STREAMED_ROWS = 32, 16  # of the backward, whether they are queries or keys
RECORD_BYTES = 16  # of a query row in the backward's scratch: lo, hi, lse and delta
NOTE_BYTES = 32  # that say in shared memory what a streamed row is


class Streaming(NamedTuple):
    """The rows that pass through shared memory."""

    rows: int  # in a step
    dims: tuple[int, ...]  # of the one or two tensors that have them
    stages: int
    has_notes: bool

    def memory(self, **others: tuple[int, int]) -> SharedMemory:
        tiles = sum(tile_bytes(self.rows, dim) for dim in self.dims)
        notes = self.has_notes * self.rows * NOTE_BYTES
        return SharedMemory(tiles=(self.stages, tiles), notes=(self.stages, notes), **others)


def key_dims(features: Features) -> tuple[int, ...]:
    """Of what is loaded for a key."""
    return (features.head_dim, features.head_dim_v)[: 2 - features.latent]


@dataclass(frozen=True)
class WideForwardVariant(KvCacheVariant):
    @property
    def name(self) -> str:
        return f"wide-forward-{self.features.name}-{ROWS}x{self.keys}-{self.stages}stage"

    @property
    def streaming(self) -> Streaming:
        return Streaming(self.keys, key_dims(self.features), self.stages, has_notes=False)

    @functools.cached_property
    def memory(self) -> SharedMemory:
        return self.streaming.memory(partial_scores=(2, 4 * ROWS * self.keys))

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from ..decode.program import kv_cache_program
        from .forward import launch

        return kv_cache_program(self, launch)


@dataclass(frozen=True)
class GradientKernel:
    """One half of the backward: it keeps keys for dK and dV, or queries for dQ."""

    features: Features
    keeps_keys: bool
    floats_at_once: int  # in an atomic addition
    stages: int

    @property
    def streaming(self) -> Streaming:
        both = (self.features.head_dim, self.features.head_dim_v)
        dims = both if self.keeps_keys else key_dims(self.features)
        return Streaming(STREAMED_ROWS, dims, self.stages, has_notes=True)

    @functools.cached_property
    def memory(self) -> SharedMemory:
        # A warp gives each lane's four words of partial S and dP, and takes two of dS and P.
        return self.streaming.memory(partial_scores=(WARPS, 4 * 32 * 16), weights=(WARPS, 32 * 8))


class GradientVariant(Variant, Protocol):
    """What the plan and the program need to know of a backward."""

    @property
    def features(self) -> Features: ...

    @property
    def kept_rows(self) -> int: ...

    @property
    def sums_dk_dv(self) -> bool:
        """Whether it adds to them in fp32, so that they must start as 0."""

    def own_arguments(self, call: Call) -> tuple[Any, ...]: ...


@dataclass(frozen=True)
class WideBackwardVariant:
    of_queries: GradientKernel
    of_keys: GradientKernel
    kept_rows = KEPT_ROWS

    @property
    def sums_dk_dv(self) -> bool:
        return self.features.key_indices

    def own_arguments(self, call: Call) -> tuple[Any, ...]:
        return ()

    @property
    def features(self) -> Features:
        return self.of_keys.features

    @property
    def name(self) -> str:
        return f"wide-backward-{self.features.name}-{KEPT_ROWS}x{STREAMED_ROWS}"

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from .backward import launch
        from .backward_program import backward_program

        return backward_program(self, launch)
