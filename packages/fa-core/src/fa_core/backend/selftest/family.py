"""Kernels that share one suite and one verdict, and the gate in front of them."""

from __future__ import annotations

import re
from dataclasses import KW_ONLY, dataclass, field

import torch

from fa_core.backend.device import Device
from fa_core.backend.selftest import admission
from fa_core.backend.selftest.admission import Ruling
from fa_core.backend.selftest.verdicts import Trial

# An entry refers to a package's families by name, which `python -m fa_core selftest` then runs.
ENTRY_POINT_GROUP = "fa_core.selftests"


@dataclass(frozen=True, eq=False)
class KernelFamily:
    """Ask it inside an op, where `torch.compile` does not trace.

    Asking launches nothing in this process, so a CUDA graph may be under capture.

    Args:
        name: Of its suite.
        cases: As "module:attribute", a sequence of `Comparison` in the kernels' own package. Only
            the child process imports them.
        proven_on: The compute capabilities on which its authors have run it. They need no test.
        may_run_untested: Whether it is used, with a warning, where the test cannot run. Leave it
            false for kernels that have never run anywhere.
    """

    name: str
    cases: str
    _: KW_ONLY
    proven_on: tuple[tuple[int, int], ...] = ()
    may_run_untested: bool = False
    _rulings: dict[torch.device, Ruling] = field(default_factory=dict, init=False, repr=False)

    def works(self, device: torch.device) -> bool:
        """For a caller with another way to compute. The first answer may wait for the test."""
        ruling = self._ruling(device)
        if ruling.status != "failed":
            return True
        if admission.is_news(self._package, self.name):
            admission.warn(self._refusal(ruling))
        return False

    def require(self, device: torch.device) -> None:
        """The same for a caller with no other way: raise a `RuntimeError` unless it works."""
        ruling = self._ruling(device)
        if ruling.status == "failed":
            raise RuntimeError(self._refusal(ruling))

    @property
    def _package(self) -> str:
        return re.split("[.:]", self.cases)[0]

    def _ruling(self, device: torch.device) -> Ruling:
        if device not in self._rulings:
            self._rulings[device] = self._rule(device)
            admission.warn_if_untested(self._package, self._rulings[device])
        return self._rulings[device]

    def _rule(self, device: torch.device) -> Ruling:
        gpu = Device.of(device)
        if gpu.type != "cuda" or gpu.capability in self.proven_on:
            return Ruling("passed")
        lenient = self.may_run_untested
        return admission.rule(trial_of(self), device, may_test=True, may_run_untested=lenient)

    def _refusal(self, ruling: Ruling) -> str:
        kernels = f"the {self.name} kernels of {self._package}"
        return f"fa does not use {kernels}, because {ruling.cause}. {admission.ADVICE}"


def trial_of(family: KernelFamily) -> Trial:
    package = family._package
    return Trial(package, family.name, ("fa_core.backend.selftest", family.cases), package)
