"""What follows from a verdict: whether kernels may run, and what the user is told."""

from __future__ import annotations

import os
import re
import warnings
from typing import Literal, NamedTuple

import torch

from fa_core.backend.selftest.child import WAIVER, Outcome
from fa_core.backend.selftest.verdicts import Record, Trial

ADVICE = (
    "`python -m fa_core selftest` tests again and prints a report for a bug ticket. "
    f"{WAIVER}=1 waives the test."
)

_warned: set[tuple[str, ...]] = set()


class Ruling(NamedTuple):
    status: Literal["pending", "passed", "waived", "untested", "failed"]
    cause: str = ""  # of the last two


def rule(trial: Trial, gpu: torch.device, *, may_test: bool, may_run_untested: bool) -> Ruling:
    if os.environ.get(WAIVER, "0") not in ("", "0"):
        return Ruling("waived")
    record = Record(trial, gpu)
    verdict = record.obtain() if may_test else record.known()
    if verdict is None:
        return Ruling("pending")
    if verdict.outcome is Outcome.PASSED:
        return Ruling("passed")
    cause = f"its {trial.suite} self-test on this GPU {verdict.outcome.value}"
    if verdict.outcome is not Outcome.COULD_NOT_RUN:
        return Ruling("failed", cause)
    cause += f" ({_last_error(verdict.log)})"
    return Ruling("untested" if may_run_untested else "failed", cause)


def is_news(*topic: str) -> bool:
    """True once in a process for each topic."""
    known = topic in _warned
    _warned.add(topic)
    return not known


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def warn_if_untested(subject: str, ruling: Ruling) -> None:
    """What stops one suite stops the others, so they share a warning."""
    if ruling.status == "untested" and is_news(subject):
        warn(f"fa uses {subject} untested, because {ruling.cause}. {ADVICE}")


def _last_error(log: str) -> str:
    # CUDA's errors end with lines of general advice, so the last line is only the second choice.
    exceptions: list[str] = re.findall(r"^[\w.]*Error\b.*", log, re.MULTILINE)
    return (exceptions or log.strip().splitlines())[-1][:200]
