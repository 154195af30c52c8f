"""Attention kernels for data-centre Blackwell GPUs. They have not yet run on one."""

from __future__ import annotations

from fa_core.backend import CachePlan, Device, Plan, Problem
from fa_core.kernels.features import unsupported
from fa_core.kernels.few_queries import kernel_plan
from fa_sm100.tiles import MAX_BACKWARD_DIM, backward_variant, forward_variant

__all__ = ["backend"]

_NO_KV_CACHE = "it has no kernels for a KV cache"


class _Blackwell:
    priority = 100

    def decline(self, problem: Problem, device: Device) -> str | None:
        if device.type != "cuda":
            return f"the tensors are on {device.type}, but must be on a CUDA device"
        if device.capability not in ((10, 0), (10, 3)):
            major, minor = device.capability
            return f"the GPU has compute capability {major}.{minor}, but must have 10.0 or 10.3"
        if reason := unsupported(problem):
            return reason
        if problem.kv_cache:
            return _NO_KV_CACHE
        dim = max(problem.head_dim, problem.head_dim_v)
        if problem.needs_grad and dim > MAX_BACKWARD_DIM:
            return f"a head dim is {dim}, but must be at most {MAX_BACKWARD_DIM} for the backward"
        return None

    def plan(self, problem: Problem, device: Device) -> Plan:
        variants = forward_variant(problem), backward_variant(problem)
        return kernel_plan(problem, device, *variants)

    def cache_plan(self, problem: Problem, device: Device) -> CachePlan:
        raise ValueError(_NO_KV_CACHE)

    def is_proven(self, problem: Problem, device: Device) -> bool:
        return False


backend = _Blackwell()
