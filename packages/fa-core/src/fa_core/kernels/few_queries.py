"""Sends plain calls with few queries and many keys to the kernels that split the keys."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fa_core.backend import CacheCall, Call, Device, Problem
from fa_core.kernels.cache import Kernel
from fa_core.kernels.plan import (
    BackwardVariant,
    BoundForward,
    KernelPlan,
    TiledVariant,
    multiprocessors,
)
from fa_core.kernels.serving import ServingPlan
from fa_core.kernels.splitting import ROWS

_LEAST_KEYS = 512
_KEYS_PER_QUERY = 8
_IDLE_FACTOR = 4  # the training kernel is the faster until it leaves most of the GPU idle


def kernel_plan(
    problem: Problem, device: Device, forward: TiledVariant, backward: BackwardVariant
) -> KernelPlan:
    """A backend's plan from its own two kernels."""
    fields = (forward, backward, device.arch, problem.needs_grad)
    if problem.needs_grad or problem.packed or problem.dropout:
        return KernelPlan(*fields)
    return InferencePlan(*fields, ServingPlan.of(replace(problem, kv_cache=True), device))


@dataclass(frozen=True)
class InferencePlan(KernelPlan):
    serving: ServingPlan

    def kernels(self) -> list[Kernel]:
        return super().kernels() + self.serving.kernels()

    def describe(self) -> str:
        return f"{super().describe()}; for few queries, {self.serving.describe()}"

    def forward(self, call: Call) -> tuple[torch.Tensor, torch.Tensor]:
        self._load_both()
        if not self.splits_keys(call):
            return super().forward(call)
        q, k, v, _, _, *options, modifiers = call
        modifiers = modifiers and modifiers._replace(statistics=None)
        lengths = q.new_full(q.shape[:1], k.shape[1], dtype=torch.int32)
        no_more = (None, None, None, None)  # keys or values to append, pages or packing
        return self.serving.attend(
            CacheCall._make((q, k, v, lengths, *no_more, *options, 0, modifiers))
        )

    def bound(self, call: Call) -> BoundForward | None:
        self._load_both()
        return None if self.splits_keys(call) else super().bound(call)

    def splits_keys(self, call: Call) -> bool:
        _, keys, kv_heads, _ = call.k.shape
        if keys < _LEAST_KEYS:
            return False
        batch, queries, heads, _ = call.q.shape
        if queries * (heads // kv_heads) <= ROWS:
            return True
        # A deterministic result must not depend on the size of the batch.
        if self.serving.deterministic or keys < _KEYS_PER_QUERY * queries:
            return False
        tiles = batch * heads * -(-queries // self.forward_variant.rows)
        return _IDLE_FACTOR * tiles <= multiprocessors(call.q.get_device())

    def _load_both(self) -> None:
        """So that a new length never compiles."""
        _ = self._forward, self.serving.launcher
