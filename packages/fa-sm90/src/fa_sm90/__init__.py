"""Attention kernels for Hopper GPUs. `fa_core` finds them through an entry point."""

from fa_sm90 import _toolkit  # noqa: F401 (first, as it checks the version of core)

# isort: split
from fa_core.backend import Device, Plan, Problem
from fa_sm90._toolkit.attention.plan import KernelPlan
from fa_sm90._toolkit.decode.few_queries import kernel_plan
from fa_sm90._toolkit.decode.plan import KvCachePlan
from fa_sm90._toolkit.wide.backend import WideBackend, is_wide
from fa_sm90._toolkit.wide.plan import wide_plan
from fa_sm90.forward_choice import RatedForward
from fa_sm90.plan import ChoiceByMask, ChoiceBySize
from fa_sm90.tiles import (
    backward_variant,
    forward_variant,
    fp8_forward_variant,
    other_backwards,
    other_forwards,
    scattered_variants,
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
        own = kernel_plan(problem, device, forward, backward)
        if not isinstance(own, KernelPlan):
            return own
        if scattered := scattered_variants(problem):
            return ChoiceByMask.added_to(own, (forward, backward), scattered)
        forwards = [RatedForward(forward, 1.0), *other_forwards(problem)]
        backwards = [backward, *other_backwards(problem)]
        if len(forwards) == len(backwards) == 1:
            return own
        return ChoiceBySize.added_to(own, forwards, backwards)


backend = _Hopper()
