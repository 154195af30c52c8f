"""Runs a suite in a child process, which may hang or fault, and has a CUDA context of its own."""

from __future__ import annotations

import enum
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

TIME_LIMIT = 300.0  # seconds for one suite, compiling included
WAIVER = "FA_SKIP_SELFTEST"

# Python itself exits with 1 or 2.
MISMATCH_STATUS = 3
DECLINED_STATUS = 4
MISMATCH_MARK = "  WRONG: "


class Outcome(enum.Enum):
    PASSED = "passed"
    MISMATCH = "gave wrong results"
    HANG = "did not finish in time"
    COULD_NOT_RUN = "could not run"
    DECLINED = "declined every case"


class Verdict(NamedTuple):
    outcome: Outcome
    log: str


_OUTCOMES = {
    0: Outcome.PASSED,
    MISMATCH_STATUS: Outcome.MISMATCH,
    DECLINED_STATUS: Outcome.DECLINED,
}


def run(command: Sequence[str], device: str, time_limit: float) -> Verdict:
    """`command` is a module and its arguments, of which the device becomes the last."""
    outcome, log = _run([str(sys.executable), "-m", *command, device], time_limit)
    # A crash may count as bad luck. It must not excuse a wrong result that came before it.
    return Verdict(Outcome.MISMATCH if MISMATCH_MARK in log else outcome, log)


def _run(arguments: list[str], time_limit: float) -> Verdict:
    variables = {
        # The child must test the packages that this process imported, however it found them.
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        WAIVER: "1",  # or its calls would wait for their own verdict
        "FA_CHECK_INPUTS": "0",  # the cases have rows and pages that belong to no sequence
        "OMP_NUM_THREADS": "1",  # on a busy host, the reference's threads would wait for each other
    }
    try:
        child = subprocess.run(
            arguments,
            env={**os.environ, **variables},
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
    if child.returncode in _OUTCOMES:
        return Verdict(_OUTCOMES[child.returncode], log)
    if child.returncode != 1 or not log.strip():  # 1 follows a traceback, which says more
        log += f"the process ended with {child.returncode}\n"
    return Verdict(Outcome.COULD_NOT_RUN, log)
