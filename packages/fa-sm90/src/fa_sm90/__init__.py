"""Attention kernels for Hopper GPUs. `fa_core` finds them through an entry point."""

from fa_sm90 import _toolkit  # noqa: F401 (first, as it checks the version of core)

# isort: split
from dataclasses import replace

from fa_core.backend import Device, Plan, Problem
from fa_sm90._toolkit.attention.plan import KernelPlan
from fa_sm90._toolkit.decode.few_queries import kernel_plan
from fa_sm90._toolkit.decode.plan import KvCachePlan
from fa_sm90._toolkit.wide.backend import WideBackend, is_wide
from fa_sm90._toolkit.wide.plan import wide_plan
from fa_sm90.plan import BlockMaskPlan, TwoWayPlan
from fa_sm90.tiles import (
    backward_variant,
    forward_variant,
    fp8_forward_variant,
    other_forwards,
    scattered_variants,
    two_kernel_variant,
)
from fa_sm90.wide.variants import wide_forward_variant
from fa_sm90.wide_backward.variants import wide_backward_variant

__all__ = ["backend"]


class _Hopper(WideBackend):
    priority = 90
    capabilities = "9.0 (Hopper)"

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return capability == (9, 0)

    def plan(self, problem: Problem, device: Device) -> Plan:
        if is_wide(problem):
            wide = wide_forward_variant(problem), wide_backward_variant(problem)
            return wide_plan(problem, device, *wide)
        if problem.has("fp8_kv") and not problem.modified:
            return KvCachePlan.of(problem, device, fp8_forward_variant(problem))
        forward, backward = forward_variant(problem), backward_variant(problem)
        own = KernelPlan(forward, backward, device.arch, problem.has("backward"), False)
        if variants := scattered_variants(problem):
            return BlockMaskPlan.of(own, KernelPlan(*variants, own.arch, own.needs_grad, False))
        others = other_forwards(problem)
        # Two kernels would cap or modify every score twice, which costs more than the sums.
        # And the host does not know how many keys a block mask leaves.
        has_choice = (
            backward.sums_dq
            and backward.folded
            and not (problem.modified or problem.has("block_mask"))
        )
        if not (problem.has("backward") and has_choice):
            plan = kernel_plan(problem, device, forward, backward)
            return plan.with_forwards(others) if isinstance(plan, KernelPlan) else plan
        own = own.with_forwards(others)
        return TwoWayPlan.of(own, replace(own, backward_variant=two_kernel_variant(problem)))


backend = _Hopper()
