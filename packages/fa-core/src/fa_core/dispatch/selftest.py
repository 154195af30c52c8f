"""Compares a backend with the reference, in a child process that may hang or fault."""

from __future__ import annotations

import enum
import os
import subprocess
import sys
from typing import NamedTuple

import torch

from fa_core.backend import Problem

TIME_LIMIT = 300.0  # seconds for one suite, compiling included

# Python itself exits with 1 or 2.
MISMATCH_STATUS = 3
DECLINED_STATUS = 4


class Suite(enum.Enum):
    ATTENTION = "attention"
    MODIFIERS = "modifiers"
    MASKS = "masks"
    KV_CACHE = "kv-cache"
    FP8 = "fp8"

    @staticmethod
    def covering(problem: Problem) -> Suite:
        if problem.has("fp8_kv"):
            return Suite.FP8
        if problem.has("kv_cache"):
            return Suite.KV_CACHE
        if problem.has("block_mask") or problem.bias_dtype == torch.bool:
            return Suite.MASKS
        return Suite.MODIFIERS if problem.modified else Suite.ATTENTION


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


def run(backend: str, device: str, suite: Suite, time_limit: float) -> Verdict:
    command = [sys.executable, "-m", "fa_core.cli.selftest_cases", backend, device, suite.value]
    # The child must test the packages that this process imported, however it found them.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        child = subprocess.run(
            command,
            env=environment,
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
