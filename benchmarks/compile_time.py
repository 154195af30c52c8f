"""Seconds to compile what a first forward and backward on Hopper wait for. It needs no GPU.

Each figure is from a new process with empty caches, which has imported PyTorch already.
"""

import argparse
import fcntl
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from first_use import CASES
from harness.cases import AttentionCase
from harness.offline import compile_fa4, import_fa4, in_new_process

ARCH = "sm_90a"


def fa_seconds(case: AttentionCase) -> tuple[float, float]:
    """Of importing, and then of compiling."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(FA_CACHE_DIR=cache, CUTE_DSL_ARCH=ARCH)
        start = time.perf_counter()
        import cutlass.cute  # noqa: F401 (flash-attn-4's import includes it, and ours does not)

        from fa_core.backend import Device, Problem
        from fa_sm90 import backend

        imported = time.perf_counter()
        problem = Problem.of(torch.bfloat16, case.dim, case.dim, backward=True, window=case.causal)
        plan: Any = backend.plan(problem, Device("cuda", (9, 0)))
        _ = plan._launchers
        compiled = time.perf_counter()
        for reserved in Path(cache).glob("*/*.reserved"):  # or its child would slow the next run
            with reserved.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
        return imported - start, compiled - imported


def fa4_seconds(case: AttentionCase) -> tuple[float, float]:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # PyTorch's warnings, from C++
    start = time.perf_counter()
    interface = import_fa4(ARCH)
    imported = time.perf_counter()
    compile_fa4(interface, case)
    return imported - start, time.perf_counter() - imported


CONTENDERS = {"fa": fa_seconds, "fa4": fa4_seconds}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for case in CASES:
        turns = [
            [in_new_process(CONTENDERS[name], case) for name in options.contenders]
            for _ in range(options.rounds)
        ]
        for name, runs in zip(options.contenders, zip(*turns, strict=True), strict=True):
            importing, compiling = map(statistics.median, zip(*runs, strict=True))
            print(f"{case.name} {name}: import {importing:.1f} s, compile {compiling:.1f} s")
