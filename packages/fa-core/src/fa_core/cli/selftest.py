"""Check kernels against the reference on this machine, and print a report for a bug ticket."""

from __future__ import annotations

import argparse
import math
import platform
import textwrap
import traceback
from collections.abc import Callable
from functools import partial
from importlib import metadata

import torch

from fa_core import dispatch
from fa_core.backend import Device, Problem
from fa_core.backend.selftest import child, family
from fa_core.backend.selftest.child import TIME_LIMIT, Outcome, Verdict
from fa_core.backend.selftest.verdicts import Record
from fa_core.cli import info, selftest_bench
from fa_core.dispatch import registry, selftest
from fa_core.dispatch.selftest import Suite

_TYPICAL = Problem(torch.bfloat16, head_dim=128, head_dim_v=128)

# By the name of the suite. Each takes a device and a time limit.
Tests = dict[str, Callable[[str, float], Verdict]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", action="append", help="or linear; repeatable; default: all that suit the GPU")
    add("--suite", action="append", type=_suite, help="repeatable; default: all")
    add("--time-limit", type=_seconds, default=TIME_LIMIT, metavar="SECONDS", help="for each suite")
    add("--bench", action="store_true", help="also time each backend that passes, beside SDPA")


def run(options: argparse.Namespace) -> int:
    healthy = info.run() == 0
    print(f"System\n  {platform.platform()}, PyTorch built for CUDA {torch.version.cuda}")
    device, packages = "cuda" if torch.cuda.is_available() else "cpu", _packages()
    names = options.backend
    if not names:
        backends = _accepting(device) if healthy else list(registry.entry_points())
        if not backends:
            print("No installed backend accepts this GPU.")
        names = [*backends, *packages]

    passed = {}
    for name in names:
        tests = _tests_of_package(packages[name]) if name in packages else _tests_of_backend(name)
        if tests is None:
            passed[name] = False
            continue
        wanted = {suite: tests[suite] for suite in options.suite or tests if suite in tests}
        if wanted:
            passed[name] = _report(name, device, wanted, options.time_limit)
    if not passed:
        print("Nothing was tested.")
    if options.bench:
        for name in passed:
            if passed[name] and name not in packages:
                selftest_bench.report(name, device)
    return 0 if passed and all(passed.values()) else 1


def _report(name: str, device: str, tests: Tests, time_limit: float) -> bool:
    """Return whether it passed a suite, and failed none."""
    outcomes = set()
    for suite, test in tests.items():
        print(f"Self-test of {name} on {device}: {suite}", flush=True)
        outcome, log = test(device, time_limit)
        print(f"{textwrap.indent(log, '  ')}{name} {outcome.value}")
        outcomes.add(outcome)
    return outcomes - {Outcome.DECLINED} == {Outcome.PASSED}


def _tests_of_backend(backend: str) -> Tests:
    def test(suite: Suite, device: str, time_limit: float) -> Verdict:
        try:
            record = Record(selftest.trial_of(backend, suite), torch.device(device))
        except Exception:  # the reference, or a backend that does not load: the child shows why
            return child.run(selftest.command(backend, suite), device, time_limit)
        return record.refresh(time_limit)

    return {suite.value: partial(test, suite) for suite in Suite}


def _tests_of_package(entry: metadata.EntryPoint) -> Tests | None:
    """None if it does not load."""

    def test(kernels: family.KernelFamily, device: str, time_limit: float) -> Verdict:
        return Record(family.trial_of(kernels), torch.device(device)).refresh(time_limit)

    try:
        return {kernels.name: partial(test, kernels) for kernels in entry.load().values()}
    except Exception:  # reported in full, and the rest is still worth testing
        traceback.print_exc()
        return None


def _packages() -> dict[str, metadata.EntryPoint]:
    """Those with suites of their own."""
    return {entry.name: entry for entry in metadata.entry_points(group=family.ENTRY_POINT_GROUP)}


def _accepting(device: str) -> list[str]:
    if device == "cpu":
        return [registry.REFERENCE]
    gpu = Device.of(torch.device(device))
    return [
        name for name in registry.entry_points() if dispatch.choose(_TYPICAL, gpu, name).backend
    ]


def _suite(name: str) -> str:
    """Not as `choices`, for which every command would import the packages."""
    known = [suite.value for suite in Suite]
    if name not in known:
        known += [x for entry in _packages().values() for x in _tests_of_package(entry) or ()]
    if name not in known:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(known)}, got {name!r}")
    return name


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text!r}")
    return seconds
