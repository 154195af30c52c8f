"""Attention kernels for Hopper GPUs. `fa_core` finds them through an entry point."""

from __future__ import annotations

from fa_core.backend import CachePlan, Device, Plan, Problem
from fa_core.kernels.features import unsupported
from fa_core.kernels.few_queries import kernel_plan
from fa_core.kernels.plan import KernelPlan
from fa_core.kernels.serving import ServingPlan
from fa_sm90.plan import TwoWayPlan
from fa_sm90.tiles import backward_variant, forward_variant, two_kernel_variant

__all__ = ["backend"]


class _Hopper:
    priority = 90

    def decline(self, problem: Problem, device: Device) -> str | None:
        if device.type != "cuda":
            return f"the tensors are on {device.type}, but must be on a CUDA device"
        if device.capability != (9, 0):
            major, minor = device.capability
            return f"the GPU has compute capability {major}.{minor}, but must have 9.0 (Hopper)"
        return unsupported(problem)

    def is_proven(self, problem: Problem, device: Device) -> bool:
        return True

    def plan(self, problem: Problem, device: Device) -> Plan:
        forward, backward = forward_variant(problem), backward_variant(problem)
        # Two kernels would cap or modify every score twice, which costs more than the sums.
        if not (problem.needs_grad and backward.sums_dq and backward.folded):
            return kernel_plan(problem, device, forward, backward)
        short = KernelPlan(forward, two_kernel_variant(problem), device.arch, True)
        return TwoWayPlan(forward, backward, device.arch, True, short)

    def cache_plan(self, problem: Problem, device: Device) -> CachePlan:
        return ServingPlan.of(problem, device)


backend = _Hopper()
