"""Compares a backend with the reference, in a child process that may hang or fault."""

from __future__ import annotations

import enum
import subprocess
import sys
from typing import NamedTuple

MISMATCH_STATUS = 3  # Python itself exits with 1 or 2


class Outcome(enum.Enum):
    PASSED = "passed"
    MISMATCH = "gave wrong results"
    HANG = "did not finish in time"
    COULD_NOT_RUN = "could not run"


class Verdict(NamedTuple):
    outcome: Outcome
    log: str


def run(backend: str, device: str, time_limit: float) -> Verdict:
    command = [sys.executable, "-m", "fa_core.selftest_cases", backend, device]
    try:
        child = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=time_limit,
            check=False,
        )
    except subprocess.TimeoutExpired as expired:
        return Verdict(Outcome.HANG, (expired.output or b"").decode(errors="replace"))
    except OSError as error:
        return Verdict(Outcome.COULD_NOT_RUN, f"cannot start {sys.executable!r}: {error}\n")
    log = child.stdout.decode(errors="replace")
    if child.returncode in (0, MISMATCH_STATUS):
        return Verdict(Outcome.MISMATCH if child.returncode else Outcome.PASSED, log)
    return Verdict(Outcome.COULD_NOT_RUN, f"{log}the process ended with {child.returncode}\n")
