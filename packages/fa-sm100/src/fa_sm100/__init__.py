"""Attention kernels for data-centre Blackwell GPUs. They have not yet run on one."""

from fa_sm100 import _toolkit  # noqa: F401 (first, as it checks the version of core)

# isort: split
from fa_core.backend import Device, Plan, Problem
from fa_sm100._toolkit.attention.backend import SERVING_FEATURES, TRAINING_FEATURES, KernelBackend
from fa_sm100._toolkit.decode.few_queries import kernel_plan
from fa_sm100.tiles import backward_variant, forward_variant

__all__ = ["backend"]


class _Blackwell(KernelBackend):
    priority = 100
    features = TRAINING_FEATURES | SERVING_FEATURES
    capabilities = "10.0 or 10.3"

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return capability in ((10, 0), (10, 3))

    def plan(self, problem: Problem, device: Device) -> Plan:
        return kernel_plan(problem, device, forward_variant(problem), backward_variant(problem))

    def is_proven(self, problem: Problem, device: Device) -> bool:
        return False


backend = _Blackwell()
