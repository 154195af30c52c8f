"""Check backends against the reference on this machine, and print a report for a bug ticket."""

from __future__ import annotations

import argparse
import math
import platform
import textwrap

import torch

from fa_core import dispatch, registry, selftest
from fa_core.backend import Problem
from fa_core.cli import info

_TYPICAL = Problem(torch.bfloat16, head_dim=128, head_dim_v=128)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", action="append", help="repeatable; default: all that accept the GPU")
    add("--time-limit", type=_seconds, default=300, metavar="SECONDS", help="for each backend")


def run(options: argparse.Namespace) -> int:
    healthy = info.run() == 0
    print(f"System\n  {platform.platform()}, PyTorch built for CUDA {torch.version.cuda}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    names = options.backend or (_accepting(device) if healthy else list(registry.entry_points()))
    if not names:
        print("No installed backend accepts this GPU.")
    passed = bool(names)
    for name in names:
        print(f"Self-test of {name} on {device}", flush=True)
        outcome, log = selftest.run(name, device, options.time_limit)
        print(f"{textwrap.indent(log, '  ')}{name} {outcome.value}")
        passed &= outcome is selftest.Outcome.PASSED
    return 0 if passed else 1


def _accepting(device: str) -> list[str]:
    if device == "cpu":
        return [registry.REFERENCE]
    gpu = dispatch.describe_device(torch.device(device))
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
