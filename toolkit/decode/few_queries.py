"""Sends plain calls with few queries and many keys to the kernels that split the keys."""

from __future__ import annotations

from dataclasses import dataclass

from fa_core.backend import Call, Device, Plan, PreparedForward, Problem

from ..attention.arguments import sequence_count
from ..attention.features import packs_bias
from ..attention.plan import KernelPlan
from ..attention.variants import TiledBackwardVariant, TiledVariant
from ..primitives.sizes import multiprocessors
from .arguments import busy_tokens
from .plan import KvCachePlan
from .split_kv import ROWS

_MIN_KEYS = 512
_KEYS_PER_QUERY = 8
_IDLE_FACTOR = 4  # the training kernel is the faster until it leaves most of the GPU idle


def kernel_plan(
    problem: Problem, device: Device, forward: TiledVariant, backward: TiledBackwardVariant
) -> Plan:
    """A backend's plan from its own two 16-bit kernels, and those for a KV cache."""
    if problem.has("fp8_kv"):
        return KvCachePlan.of(problem, device)
    if problem.has("kv_cache"):
        return KvCachePlan.of(problem, device, forward)
    fields = (forward, backward, device.arch, problem.has("backward"), packs_bias(problem))
    # A deterministic result must not depend on the other sequences of a packed call.
    is_independent = problem.features >= {"packed", "deterministic"}
    if is_independent or problem.features & {"backward", "dropout", "block_mask"}:
        return KernelPlan(*fields)
    kv_cache = KvCachePlan.of(problem, device)
    return InferencePlan(*fields, kv_cache, alternatives=(kv_cache.variant,))


@dataclass(frozen=True)
class InferencePlan(KernelPlan):
    kv_cache: KvCachePlan

    def describe(self) -> str:
        return f"{super().describe()}; for few queries, {self.kv_cache.describe()}"

    def launcher_for(self, call: Call) -> PreparedForward:
        if self.splits_keys(call):
            _ = self._launchers  # so that a new length never compiles
            return self.kv_cache.launcher_for(call)
        return super().launcher_for(call)

    def splits_keys(self, call: Call) -> bool:
        keys, kv_heads, _ = call.k.shape[-3:]
        if keys < _MIN_KEYS:
            return False
        queries, heads, _ = call.q.shape[-3:]
        rows, blocks = self.forward_variant.rows, multiprocessors(call.q.get_device())
        if call.cu_seqlens_q is not None:
            return _KEYS_PER_QUERY * queries <= keys and queries < busy_tokens(heads, rows, blocks)
        if queries * (heads // kv_heads) <= ROWS:
            return True
        # A deterministic result must not depend on the size of the batch.
        if call.deterministic or keys < _KEYS_PER_QUERY * queries:
            return False
        return _IDLE_FACTOR * sequence_count(call) * heads * -(-queries // rows) <= blocks
