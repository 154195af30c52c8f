"""Keeps automatic dispatch away from unproven kernels until they have passed the self-test."""

from __future__ import annotations

import torch

from fa_core.backend import Device, Problem
from fa_core.backend.selftest import admission
from fa_core.backend.selftest.admission import Ruling
from fa_core.dispatch import registry
from fa_core.dispatch.selftest import Suite, trial_of

ADVICE = f"{admission.ADVICE} `backend=` forces a backend without it."


class Gate:
    """Judges the backends that accept one problem on one GPU, and notes what it found."""

    def __init__(
        self, problem: Problem, device: Device, gpu: torch.device, *, may_test: bool
    ) -> None:
        self._problem, self._device, self._gpu, self._may_test = problem, device, gpu, may_test
        self._suite = Suite.covering(problem)
        self._admitted: Ruling | None = None  # unless the chosen backend needs no test
        self.failures: dict[str, str] = {}

    @property
    def status(self) -> str:
        """Of the backend that was let through, as `Explanation.selftest`."""
        return "" if self._admitted is None else self._admitted.status

    def objection(self, name: str) -> str | None:
        """Why the backend must not be used, if so."""
        backend = registry.load(name)
        if backend.is_proven(self._problem, self._device):
            return None
        ruling = admission.rule(
            trial_of(name, self._suite),
            self._gpu,
            may_test=self._may_test,
            may_run_untested=backend.may_run_untested(self._problem, self._device),
        )
        if ruling.status != "failed":
            self._admitted = ruling
            return None
        self.failures[name] = ruling.cause
        return ruling.cause

    def warn_of_failures(self, chosen: str) -> None:
        """Warn once in a process of each self-test that did not pass."""
        news = [name for name in self.failures if admission.is_news(name, self._suite.value)]
        if news:
            causes = "; ".join(f"not {name}, because {self.failures[name]}" for name in news)
            admission.warn(f"fa uses the backend {chosen} and {causes}. {ADVICE}")
        if self._admitted is not None:
            admission.warn_if_untested(chosen, self._admitted)
