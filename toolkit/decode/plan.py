"""The plan for a KV cache, which every kernel backend shares.

Decoding is bound by memory, so warp-level products and cp.async are enough on any GPU.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fa_core.backend import (
    OPEN_SIDE,
    Call,
    Device,
    Kernel,
    Launcher,
    Plan,
    Problem,
    Results,
    capacity,
)

from ..attention import arguments
from ..attention.arguments import empty_results, prepared, scratch, sequence_count
from ..attention.features import Features
from ..primitives.layout import readable, trimmed
from ..primitives.shared_memory import SharedMemory
from ..primitives.sizes import multiprocessors, round_up
from . import split_kv
from .split_kv import ROWS, Partials, RequestTable

# Keys and stages within 99 KB, by the larger head dim in panels of 64 columns.
_TILES = {1: (64, 4), 2: (64, 3), 3: (32, 4), 4: (32, 3)}
_MAX_RESIDENT_BLOCKS = 2  # for which a multiprocessor has registers
_RESERVED_BY_DRIVER = 1024
_DECODING_ROWS = 16  # that one warp holds
_SATURATING_STEP_BYTES = 32 << 10


@dataclass(frozen=True)
class KvCacheVariant:
    features: Features
    paged: bool
    overlaps_launches: bool  # each kernel is a programmatic dependent of the one before
    keys: int
    stages: int

    @property
    def name(self) -> str:
        kind = "paged" if self.paged else "dense"
        return f"kvcache-{kind}-{self.features.name}-{ROWS}x{self.keys}-{self.stages}stage"

    @property
    def memory(self) -> SharedMemory:
        return SharedMemory(**self.features.kv_rings(self.keys, self.stages))

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from .program import kv_cache_program

        return kv_cache_program(self)


class SplitLimits(NamedTuple):
    """What the host decides from sizes alone. The lengths are for the device to read."""

    capacity: int  # of one request
    blocks: int  # to launch
    resident_blocks: int  # that the GPU runs at once, among which the keys are shared out
    max_splits: int
    rounds: int
    round_rows: int  # of partial results; 0 if there is one round
    partial_rows: int  # to allocate

    @staticmethod
    def of(call: Call, keys: int, deterministic: bool, resident_blocks: int) -> SplitLimits:
        requests, kv_heads = sequence_count(call), call.k.shape[2]
        slots = min(capacity(call), OPEN_SIDE - 1)
        tokens, heads = call.q.shape[:-2].numel(), call.q.shape[-2]
        most, least = split_kv.MAX_SPLITS, split_kv.MIN_STEPS
        if deterministic:
            most, least = split_kv.DETERMINISTIC_MAX_SPLITS, split_kv.DETERMINISTIC_MIN_STEPS
        most = max(min(most, call.num_splits or most, -(-slots // keys) // least), 1)
        rounds, round_rows = 1, 0
        if deterministic:
            split_tokens = min(tokens, split_kv.DETERMINISTIC_MAX_TOKENS * requests)
            partial_rows = split_tokens * heads * most
            room = split_kv.ROUND_BYTES // Partials(round_up(call.v.shape[3], 8)).offset(1)
            if partial_rows > room and most > 1:
                # The last request of a round may reach past its rows.
                rounds, round_rows = partial_rows // room + 1, room
                partial_rows = room + split_kv.DETERMINISTIC_MAX_TOKENS * heads * most
        else:
            partial_rows = min(tokens * heads * most, resident_blocks * ROWS)
        tiles = (tokens * (heads // kv_heads) + (ROWS - 1) * requests) // ROWS * kv_heads
        blocks = min(tiles * most, tiles + resident_blocks)
        partial_rows = partial_rows if most > 1 else 1
        return SplitLimits(slots, blocks, resident_blocks, most, rounds, round_rows, partial_rows)


@dataclass(frozen=True)
class KvCachePlan(Plan):
    variant: KvCacheVariant
    arch: str
    deterministic: bool

    @staticmethod
    def of(problem: Problem, device: Device) -> KvCachePlan:
        features = Features.of(problem)
        tile = _TILES[features.panels]
        variant = KvCacheVariant(features, problem.has("paged"), device.capability >= (9, 0), *tile)
        return KvCachePlan(variant, device.arch, problem.has("deterministic"))

    def kernels(self) -> list[Kernel]:
        return [Kernel(self.variant, self.arch)]

    def describe(self) -> str:
        return self.variant.name

    def forward(self, call: Call) -> Results:
        features = self.variant.features
        inputs = prepared(call, features)
        out, lse = empty_results(inputs, features)
        gpu = call.q.get_device()
        resident = _resident_blocks(gpu, self.variant.memory.size)
        if self._one_block_saturates(call):
            resident = multiprocessors(gpu)
        limits = SplitLimits.of(call, self.variant.keys, self.deterministic, resident)
        self.launcher(
            *arguments.inputs(inputs),
            *(arguments.modifiers(call) if features.modified else ()),
            *(call.cache_seqlens, call.page_table, *_appended(call, inputs), out, lse),
            scratch(inputs, RequestTable.size(sequence_count(call))),
            scratch(inputs, Partials(features.head_dim_v).offset(limits.partial_rows)),
            *limits[:-1],
            int(self.deterministic),
        )
        if call.new_k is not None:
            for cache, used in zip((call.k, call.v), (inputs.k, inputs.v), strict=True):
                if used is not cache:  # the kernels could not read it, and appended to a copy
                    cache.copy_(used[..., : cache.shape[-1]])
        return Results(trimmed(out, call.v.shape[-1]), lse)

    def _one_block_saturates(self, call: Call) -> bool:
        """Whether one block on each multiprocessor keeps memory busy. A second then slows it.

        Looking up pages, small steps and more rows all need the second to hide their latency.
        """
        variant, features = self.variant, self.variant.features
        if self.arch != "sm_90a" or variant.paged or features.packed or features.modified:
            return False
        rows = call.q.shape[1] * call.q.shape[2] // call.k.shape[2]
        step_bytes = 2 * variant.keys * (features.head_dim + features.head_dim_v)
        return rows <= _DECODING_ROWS and step_bytes >= _SATURATING_STEP_BYTES

    @functools.cached_property
    def launcher(self) -> Launcher:
        return Kernel(self.variant, self.arch).launcher()


def _appended(call: Call, inputs: Call) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The new keys and values, or stand-ins of their type, and how many tokens they hold."""
    if call.new_k is None or call.new_v is None:
        if call.cu_seqlens_q is None:
            return inputs.k, inputs.v, 0
        return inputs.k[0], inputs.v[0], 0
    k, v = readable(call.new_k, inputs.k.shape[-1]), readable(call.new_v, inputs.v.shape[-1])
    return k, v, k.shape[:-2].numel()


@functools.cache
def _resident_blocks(device_index: int, shared_bytes: int) -> int:
    room = torch.cuda.get_device_properties(device_index).shared_memory_per_multiprocessor
    each = min(room // (shared_bytes + _RESERVED_BY_DRIVER), _MAX_RESIDENT_BLOCKS)
    return each * multiprocessors(device_index)
