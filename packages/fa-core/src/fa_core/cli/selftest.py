"""Check backends against the reference on this machine, and print a report for a bug ticket."""

from __future__ import annotations

import argparse
import math
import platform
import textwrap

import torch

from fa_core import dispatch
from fa_core.backend import Device, Problem
from fa_core.cli import info
from fa_core.dispatch import registry, selftest
from fa_core.dispatch.selftest import TIME_LIMIT, Outcome, Suite, Verdict
from fa_core.dispatch.verdicts import Record

_TYPICAL = Problem(torch.bfloat16, head_dim=128, head_dim_v=128)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", action="append", help="repeatable; default: all that accept the GPU")
    add("--suite", action="append", choices=[x.value for x in Suite], help="default: all")
    add("--time-limit", type=_seconds, default=TIME_LIMIT, metavar="SECONDS", help="for each suite")


def run(options: argparse.Namespace) -> int:
    healthy = info.run() == 0
    print(f"System\n  {platform.platform()}, PyTorch built for CUDA {torch.version.cuda}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    names = options.backend or (_accepting(device) if healthy else list(registry.entry_points()))
    if not names:
        print("No installed backend accepts this GPU.")
    suites = [Suite(name) for name in options.suite] if options.suite else list(Suite)
    passed = [_report(name, device, suites, options.time_limit) for name in names]
    return 0 if passed and all(passed) else 1


def _report(backend: str, device: str, suites: list[Suite], time_limit: float) -> bool:
    """Return whether the backend passed a suite, and failed none."""
    outcomes = set()
    for suite in suites:
        print(f"Self-test of {backend} on {device}: {suite.value}", flush=True)
        outcome, log = _test(backend, device, suite, time_limit)
        print(f"{textwrap.indent(log, '  ')}{backend} {outcome.value}")
        outcomes.add(outcome)
    return outcomes - {Outcome.DECLINED} == {Outcome.PASSED}


def _test(backend: str, device: str, suite: Suite, time_limit: float) -> Verdict:
    try:
        record = Record(backend, torch.device(device), suite)
    except Exception:  # the reference, or a backend that does not load: the child shows why
        return selftest.run(backend, device, suite, time_limit)
    return record.refresh(time_limit)


def _accepting(device: str) -> list[str]:
    if device == "cpu":
        return [registry.REFERENCE]
    gpu = Device.of(torch.device(device))
    return [
        name for name in registry.entry_points() if dispatch.choose(_TYPICAL, gpu, name).backend
    ]


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text!r}")
    return seconds
