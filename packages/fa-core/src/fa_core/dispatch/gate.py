"""Keeps automatic dispatch away from unproven kernels until they have passed the self-test."""

from __future__ import annotations

import re
import warnings

import torch

from fa_core.backend import Device, Problem
from fa_core.dispatch import registry
from fa_core.dispatch.selftest import Outcome, Suite
from fa_core.dispatch.verdicts import Record

ADVICE = (
    "`python -m fa_core selftest` tests again and prints a report for a bug ticket. "
    "`backend=` forces a backend without the test."
)

_warned: set[tuple[str, Suite]] = set()


class Gate:
    """Judges the backends that accept one problem on one GPU, and notes what it found."""

    def __init__(
        self, problem: Problem, device: Device, gpu: torch.device, *, may_test: bool
    ) -> None:
        self._problem, self._device, self._gpu, self._may_test = problem, device, gpu, may_test
        self._suite = Suite.covering(problem)
        self.failures: dict[str, str] = {}
        self.status = ""  # of the backend that was let through, as `Explanation.selftest`

    def objection(self, backend: str) -> str | None:
        """Why the backend must not be used, if so."""
        if registry.load(backend).is_proven(self._problem, self._device):
            return None
        record = Record(backend, self._gpu, self._suite)
        verdict = record.obtain() if self._may_test else record.known()
        if verdict is None or verdict.outcome is Outcome.PASSED:
            self.status = "pending" if verdict is None else "passed"
            return None
        cause = verdict.outcome.value
        if verdict.outcome is Outcome.COULD_NOT_RUN:
            cause += f" ({_last_error(verdict.log)})"
        self.failures[backend] = f"its {self._suite.value} self-test on this GPU {cause}"
        return self.failures[backend]

    def warn_of_failures(self, stand_in: str) -> None:
        """Warn once in a process of each failed self-test."""
        news = [name for name in self.failures if (name, self._suite) not in _warned]
        if news:
            _warned.update((name, self._suite) for name in news)
            causes = "; ".join(f"not {name}, because {self.failures[name]}" for name in news)
            warnings.warn(
                f"fa uses the backend {stand_in} and {causes}. {ADVICE}",
                RuntimeWarning,
                stacklevel=2,
            )


def _last_error(log: str) -> str:
    # CUDA's errors end with lines of general advice, so the last line is only the second choice.
    exceptions: list[str] = re.findall(r"^[\w.]*Error\b.*", log, re.MULTILINE)
    return (exceptions or log.strip().splitlines())[-1][:200]
