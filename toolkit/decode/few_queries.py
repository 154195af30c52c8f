"""Sends plain calls with few queries and many keys to the kernels that split the keys."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fa_core.backend import BoundForward, Call, Device, Kernel, Plan, Problem, Results

from ..attention.plan import KernelPlan
from ..attention.variants import TiledBackwardVariant, TiledVariant
from ..primitives.sizes import multiprocessors
from .plan import KvCachePlan
from .split_kv import ROWS

_MIN_KEYS = 512
_KEYS_PER_QUERY = 8
_IDLE_FACTOR = 4  # the training kernel is the faster until it leaves most of the GPU idle


def kernel_plan(
    problem: Problem, device: Device, forward: TiledVariant, backward: TiledBackwardVariant
) -> Plan:
    """A backend's plan from its own two kernels, and those for a KV cache."""
    if problem.has("kv_cache"):
        return KvCachePlan.of(problem, device)
    fields = (forward, backward, device.arch, problem.has("backward"))
    if problem.features & {"backward", "packed", "dropout"}:
        return KernelPlan(*fields)
    return InferencePlan(*fields, KvCachePlan.of(problem, device))


@dataclass(frozen=True)
class InferencePlan(KernelPlan):
    kv_cache: KvCachePlan

    def kernels(self) -> list[Kernel]:
        return super().kernels() + self.kv_cache.kernels()

    def describe(self) -> str:
        return f"{super().describe()}; for few queries, {self.kv_cache.describe()}"

    def forward(self, call: Call) -> Results:
        self._load_both()
        if not self.splits_keys(call):
            return super().forward(call)
        lengths = call.q.new_full(call.q.shape[:1], call.k.shape[1], dtype=torch.int32)
        return self.kv_cache.forward(call._replace(cache_seqlens=lengths))

    def bind(self, call: Call) -> BoundForward | None:
        self._load_both()
        return None if self.splits_keys(call) else super().bind(call)

    def splits_keys(self, call: Call) -> bool:
        _, keys, kv_heads, _ = call.k.shape
        if keys < _MIN_KEYS:
            return False
        batch, queries, heads, _ = call.q.shape
        if queries * (heads // kv_heads) <= ROWS:
            return True
        # A deterministic result must not depend on the size of the batch.
        if self.kv_cache.deterministic or keys < _KEYS_PER_QUERY * queries:
            return False
        tiles = batch * heads * -(-queries // self.forward_variant.rows)
        return _IDLE_FACTOR * tiles <= multiprocessors(call.q.get_device())

    def _load_both(self) -> None:
        """So that a new length never compiles."""
        _ = self._forward, self.kv_cache.launcher
