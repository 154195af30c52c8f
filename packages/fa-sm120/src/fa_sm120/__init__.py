"""Attention kernels that fit 99 KB of shared memory and run on every GPU from SM80 on."""

from __future__ import annotations

from fa_core.backend import CachePlan, Device, Plan, Problem
from fa_core.kernels.features import unsupported
from fa_core.kernels.few_queries import kernel_plan
from fa_core.kernels.serving import ServingPlan
from fa_sm120 import ladder

__all__ = ["backend"]


class _Portable:
    priority = 10  # below the package made for a GPU

    def decline(self, problem: Problem, device: Device) -> str | None:
        if device.type != "cuda":
            return f"the tensors are on {device.type}, but must be on a CUDA device"
        if device.capability < (8, 0):
            major, minor = device.capability
            return f"the GPU has compute capability {major}.{minor}, but must have 8.0 or above"
        return unsupported(problem)

    def is_proven(self, problem: Problem, device: Device) -> bool:
        return True

    def plan(self, problem: Problem, device: Device) -> Plan:
        variants = ladder.forward_variant(problem, device), ladder.backward_variant(problem, device)
        return kernel_plan(problem, device, *variants)

    def cache_plan(self, problem: Problem, device: Device) -> CachePlan:
        return ServingPlan.of(problem, device)


backend = _Portable()
