"""The plan for a KV cache, which every kernel backend shares.

Decoding is bound by memory, so warp-level products and cp.async are enough on any GPU. Prefill goes
to the backend's own forward kernel.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fa_core.backend import (
    Call,
    Device,
    Kernel,
    Launcher,
    PreparedForward,
    Problem,
    Results,
    Rotary,
    compile_ahead,
    out_dtype,
)

from ..attention import arguments
from ..attention.arguments import persistent_blocks, prepared, result_allocators
from ..attention.features import DENSE, PACKED, PAGE_BOX_ROWS, PAGED, SCATTERED, Features
from ..attention.plan import LaunchingPlan
from ..attention.variants import TiledVariant
from ..primitives.allocation import allocator
from ..primitives.layout import readable, trimmed
from ..primitives.shared_memory import SharedMemory
from ..primitives.sizes import multiprocessors
from .arguments import KeyLists, NewRows, RotaryTables, Routing, RowStrides, SplitLimits
from .split_kv import DECODING_SHARE, ROWS, Partials, RequestTable

# Keys and stages within 99 KB, by the larger head dim in panels of 64 columns.
_TILES = {1: (64, 4), 2: (64, 3), 3: (32, 4), 4: (32, 3)}
_FP8_TILES = {1: (128, 3), 2: (128, 3), 3: (64, 3), 4: (64, 3)}
_MAX_RESIDENT_BLOCKS = 2  # for which a multiprocessor has registers
_RESERVED_BY_DRIVER = 1024
_DECODING_ROWS = 16  # that one warp holds
_SATURATING_STEP_BYTES = 32 << 10
_NO_ROTARY = (*RotaryTables(), *RowStrides())


def converts_fp8(device: Device) -> bool:
    return device.capability >= (8, 9)


def kv_source(problem: Problem) -> str:
    has_packed_keys = problem.has("packed") and not problem.has("kv_cache")
    return PAGED if problem.has("paged") else PACKED if has_packed_keys else DENSE


@dataclass(frozen=True)
class KvCacheVariant:
    features: Features
    overlaps_launches: bool  # each kernel is a programmatic dependent of the one before
    native_fp8: bool  # an instruction converts it
    keys: int
    stages: int

    @property
    def name(self) -> str:
        return f"kvcache-{self.features.name}-{ROWS}x{self.keys}-{self.stages}stage"

    @functools.cached_property
    def memory(self) -> SharedMemory:
        return SharedMemory(**self.features.kv_rings(self.keys, self.stages))

    def program(self) -> tuple[Any, tuple[Any, ...]]:
        from .program import kv_cache_program

        return kv_cache_program(self)


@dataclass(frozen=True)
class KvCachePlan(LaunchingPlan):
    """It also takes calls without a cache, whose k and v are then a full one."""

    variant: KvCacheVariant
    arch: str
    prefill: TiledVariant | None  # the backend's forward kernel, if it may take requests

    @staticmethod
    def of(problem: Problem, device: Device, prefill: TiledVariant | None = None) -> KvCachePlan:
        features = replace(Features.as_given(problem), kv_source=kv_source(problem))
        tile = (_FP8_TILES if features.fp8_kv else _TILES)[features.panels]
        abilities = device.capability >= (9, 0), features.fp8_kv and converts_fp8(device)
        return KvCachePlan(KvCacheVariant(features, *abilities, *tile), device.arch, prefill)

    @property
    def features(self) -> Features:
        return self.variant.features

    def kernels(self) -> list[Kernel]:
        variants: list[Any] = [self.variant, *self._prefills.values()]
        return [Kernel(variant, self.arch) for variant in variants]

    def describe(self) -> str:
        prefills = " or ".join(variant.name for variant in self._prefills.values())
        return f"{self.variant.name}; for prefill, {prefills}" if prefills else self.variant.name

    def forward_rotated(self, call: Call, rotary: Rotary) -> Results:
        if call.new_k is None or not RotaryTables.can_hold(rotary, call):
            return super().forward_rotated(call, rotary)
        return self._run(call, None, rotary)

    def prepare(self, call: Call, out: Tensor | None) -> PreparedForward | None:
        return super().prepare(call, out) if self._with_readable_rows(call) is call else None

    def launcher_for(self, call: Call, rotary: tuple[Any, ...] = _NO_ROTARY) -> PreparedForward:
        features = self.features
        blocks = persistent_blocks(call, multiprocessors(call.q.get_device()))
        # Loaded whether it is needed or not, so that a new length never compiles.
        split, prefill = self.load(self.variant), self._prefill_launcher(call)
        routing = self._routing(call, blocks)
        limits = self._limits(call, routes=bool(routing.tile_rows))
        table_size = RequestTable.size(limits.requests)
        partial_rows = limits.partial_rows + routing.partial_rows(call)
        scratch_size = table_size + Partials(features.head_dim_v).offset(partial_rows)
        new = (*NewRows.of(call.new_k), *RowStrides.of(call.new_k), *RowStrides.of(call.new_v))
        constants = (table_size, *limits, *routing, *new, *rotary)
        for_prefill = (table_size, limits.requests, routing.max_splits, DECODING_SHARE, blocks)
        new_out, new_lse = result_allocators(call, features)
        new_scratch = allocator((scratch_size,), torch.uint8, call.q.device)
        inputs_of, routes = _inputs_reader(call, features), bool(routing.tile_rows)

        def forward(call: Call, out: Tensor | None) -> Results:
            out, lse = new_out() if out is None else out, new_lse()
            shared = (*inputs_of(call), out, lse, new_scratch())
            split(*shared, *_addresses(call), *constants)
            if routes:
                prefill(*shared, *for_prefill)
            return Results(out, lse)

        return forward

    def load(self, variant: Any) -> Launcher:
        """Remembered by identity, as hashing a variant takes microseconds."""
        if id(variant) not in self._launchers:
            if variant is self.variant:
                compile_ahead(self.kernels()[1:])
            self._launchers[id(variant)] = Kernel(variant, self.arch).launcher()
        return self._launchers[id(variant)]

    def _run(self, call: Call, out: Tensor | None, rotary: Rotary | None = None) -> Results:
        given = self._with_readable_rows(prepared(call, self.features))
        ready, turning = given, _NO_ROTARY
        if rotary is not None:
            ready = given._replace(q=given.q.new_empty(given.q.shape))
            turning = (*RotaryTables.of(rotary, given.q), *RowStrides.of(given.q))
        out, lse, _ = self.launcher_for(ready, turning)(ready, out)
        if call.new_k is not None:
            for cache, used in zip((call.k, call.v), (ready.k, ready.v), strict=True):
                if used is not cache:  # the kernels could not read it, and appended to a copy
                    cache.copy_(used[..., : cache.shape[-1]])
        return Results(trimmed(out, call.v.shape[-1]), lse)

    def _with_readable_rows(self, call: Call) -> Call:
        if call.new_k is None or call.new_v is None:
            return call
        k = readable(call.new_k, self.features.head_dim)
        v = readable(call.new_v, self.features.head_dim_v)
        return call if k is call.new_k and v is call.new_v else call._replace(new_k=k, new_v=v)

    @functools.cached_property
    def _launchers(self) -> dict[int, Launcher]:
        return {}

    @functools.cached_property
    def _prefills(self) -> dict[str, Any]:
        """By their source of K and V."""
        forward: Any = self.prefill
        if forward is None:
            return {}
        sources = (PAGED, SCATTERED) if self.features.has_pages else (self.features.kv_source,)
        return {x: replace(forward, features=replace(self.features, kv_source=x)) for x in sources}

    def _prefill_launcher(self, call: Call) -> Any:
        source, table = self.features.kv_source, call.page_table
        if table is not None and table.shape[1] > 1 and call.k.shape[1] % PAGE_BOX_ROWS:
            source = SCATTERED
        return self.load(self._prefills[source]) if self._prefills else None

    def _routing(self, call: Call, multiprocessors: int) -> Routing:
        if self.prefill is None:
            return Routing()
        # Only there do the warps without rows rest, so that a decode costs no more than its reads.
        return Routing.of(call, self.prefill.rows, multiprocessors, self.arch == "sm_90a")

    def _limits(self, call: Call, routes: bool) -> SplitLimits:
        gpu, variant = call.q.get_device(), self.variant
        resident = _resident_blocks(gpu, variant.memory.size)
        if self._one_block_saturates(call):
            resident = multiprocessors(gpu)
        return SplitLimits.of(call, variant.keys, variant.features.head_dim_v, resident, routes)

    def _one_block_saturates(self, call: Call) -> bool:
        """Whether one block on each multiprocessor keeps memory busy. A second then slows it.

        Looking up pages, widening FP8, small steps and more rows all need the second to hide their
        latency.
        """
        features = self.features
        has_latency = features.has_pages or features.packed or features.modified or features.fp8_kv
        if self.arch != "sm_90a" or has_latency:
            return False
        rows = call.q.shape[1] * call.q.shape[2] // call.k.shape[2]
        step_bytes = 2 * self.variant.keys * (features.head_dim + features.head_dim_v)
        return rows <= _DECODING_ROWS and step_bytes >= _SATURATING_STEP_BYTES


def _inputs_reader(call: Call, features: Features) -> Any:
    """A function that gives the arguments that both programs begin with, for calls like this."""
    numbers, dtype = arguments.numbers(call), out_dtype(call)
    modified, tensors = features.modified, arguments.tensors

    def inputs_of(call: Call) -> tuple[Any, ...]:
        modifiers = arguments.modifiers(call, features) if modified else ()
        if not features.fp8_kv:
            return tensors(call) + numbers + modifiers
        q, k, v, *others = tensors(call)
        pairs = (q.view(dtype) if features.fp8_q else q, k.view(dtype), v.view(dtype))
        return (*pairs, *others, *numbers, *modifiers, *arguments.scales(call))

    return inputs_of


def _addresses(call: Call) -> tuple[int, ...]:
    """The fields of `Addresses`, and of `KeyLists` if the call has any."""
    lengths, k, v = call.cache_seqlens, call.new_k, call.new_v
    own = (
        0 if lengths is None else lengths.data_ptr(),
        0 if k is None else k.data_ptr(),
        0 if v is None else v.data_ptr(),
    )
    return own if call.key_indices is None else (*own, *KeyLists.of(call.key_indices))


@functools.cache
def _resident_blocks(device_index: int, shared_bytes: int) -> int:
    room = torch.cuda.get_device_properties(device_index).shared_memory_per_multiprocessor
    each = min(room // (shared_bytes + _RESERVED_BY_DRIVER), _MAX_RESIDENT_BLOCKS)
    return each * multiprocessors(device_index)
