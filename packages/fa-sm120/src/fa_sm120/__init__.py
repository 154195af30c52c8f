"""Attention kernels that fit 99 KB of shared memory and run on every GPU from SM80 on."""

from fa_sm120 import _toolkit  # noqa: F401 (first, as it checks the version of core)

# isort: split
from fa_core.backend import Device, Plan, Problem
from fa_sm120 import tiles
from fa_sm120._toolkit.decode.few_queries import kernel_plan
from fa_sm120._toolkit.wide.backend import WideBackend, is_wide
from fa_sm120._toolkit.wide.plan import wide_plan

__all__ = ["backend"]


class _Portable(WideBackend):
    priority = 10  # below the package made for a GPU
    capabilities = "8.0 or above"

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return capability >= (8, 0)

    def is_proven(self, problem: Problem, device: Device) -> bool:
        return device.capability == (9, 0)

    def may_run_untested(self, problem: Problem, device: Device) -> bool:
        """An H100 has run these kernels, and most GPUs have no others."""
        return True

    def plan(self, problem: Problem, device: Device) -> Plan:
        if is_wide(problem):
            return wide_plan(problem, device)
        variants = tiles.forward_variant(problem, device), tiles.backward_variant(problem, device)
        return kernel_plan(problem, device, *variants)


backend = _Portable()
