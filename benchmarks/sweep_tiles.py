"""Time other tile shapes of a backend against its table's choice.

A candidate names a backend, a pass, the head dims, and the fields of the variant that it changes:

    python benchmarks/sweep_tiles.py sm90:forward:128:keys=96 sm120:backward:192/128:dout_stages=1

The pass `two_kernels` is the backward that `deterministic=True` selects.

A candidate whose result differs from the table's by more than rounding is marked WRONG.

With `--screen sm_90a` it needs no GPU: it compiles for that target, and prints each
candidate's shared memory, its spills and its waits for wgmma, which soar if registers run short.
"""

from __future__ import annotations

import argparse
import ast
import functools
import importlib
import multiprocessing
import re
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from harness.cases import AttentionCase as Cell
from harness.grids import TRAINING as GRID
from harness.timing import gpu_milliseconds

from fa_core import dispatch
from fa_core.backend import OPEN_SIDE, Call, Device, Problem
from fa_core.backend.compiler import Kernel
from fa_core.cli.precompile import parse_target

Group = tuple[str, str, int, int]  # backend, pass, head dim, head dim of v


def parse(candidates: Sequence[str]) -> dict[Group, list[str]]:
    groups: dict[Group, list[str]] = {}
    for candidate in candidates:
        backend, pass_name, dims, changes = candidate.split(":")
        dim, _, dim_v = dims.partition("/")
        labels = groups.setdefault((backend, pass_name, int(dim), int(dim_v or dim)), [""])
        labels += [changes] if changes else []
    return groups


def plan_of(group: Group, changes: str, causal: bool, device: Device) -> Any:
    backend, pass_name, dim, dim_v = group
    switches = {"backward": pass_name != "forward", "deterministic": pass_name == "two_kernels"}
    problem = Problem.of(torch.bfloat16, dim, dim_v, window=causal, **switches)
    chosen: Any = dispatch.plan(problem, device, backend)
    # A plain plan, which has no other kernels to turn to for some sizes.
    plain: Any = importlib.import_module(f"fa_{backend}._toolkit.attention.plan").KernelPlan
    variants = chosen.forward_variant, chosen.backward_variant
    plan = plain(*variants, chosen.arch, chosen.needs_grad, packs_bias=False)
    call: Any = ast.parse(f"f({changes})", mode="eval").body
    fields = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    field = f"{direction(group)}_variant"
    return replace(plan, **{field: replace(getattr(plan, field), **fields)})


def direction(group: Group) -> str:
    return "forward" if group[1] == "forward" else "backward"


def variant_of(group: Group, changes: str, device: Device) -> Any:
    return getattr(plan_of(group, changes, False, device), f"{direction(group)}_variant")


def shared_bytes(variant: Any) -> int:
    return max(own.memory.size for own in (variant, getattr(variant, "dq_variant", None)) if own)


def fits(variant: Any) -> bool:
    return shared_bytes(variant) <= sys.modules[variant.__module__].SHARED_MEMORY_LIMIT


def own_gpu() -> Device:
    return Device.of(torch.device("cuda"))


def screen(groups: dict[Group, list[str]], device: Device) -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tests.machine_code import machine_code

    for group, labels in groups.items():
        print(*group, "| shared bytes, spilled bytes, wgmma waits")
        for changes in labels:
            variant = variant_of(group, changes, device)
            figures = [shared_bytes(variant), "too", "large"]
            if fits(variant):
                functions = machine_code(Kernel(variant, device.arch)).functions.values()
                figures[1] = max(function.stack_bytes for function in functions)
                figures[2] = max(function.count("WARPGROUP.DEPBAR") for function in functions)
            print(*(f"{figure:>7}" for figure in figures), "", changes or "(table)", flush=True)


def compile_all(groups: dict[Group, list[str]]) -> None:
    for group, labels in groups.items():
        for changes in labels:
            if not fits(variant := variant_of(group, changes, own_gpu())):
                size = shared_bytes(variant)
                raise SystemExit(f"{group} {changes} needs {size} bytes of shared memory")
    kernels = {
        kernel
        for group, labels in groups.items()
        for changes in labels
        for causal in (False, True)
        for kernel in plan_of(group, changes, causal, own_gpu()).kernels()
    }
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(Kernel.ensure_cached, kernels))


def cells_of(dim: int, pattern: str) -> list[Cell]:
    nearest = min((64, 128, 256), key=lambda size: abs(size - dim))
    cells = (cell for cell in GRID if cell.dim == nearest and re.search(pattern, cell.name))
    return [cell._replace(dim=dim) for cell in cells]


def time_cell(group: Group, labels: list[str], cell: Cell, rounds: int, budget: float) -> list[str]:
    """TFLOP/s of each candidate."""
    pass_name, (dim, dim_v) = direction(group), group[2:]
    shapes = ((cell.heads, dim), (cell.kv_heads, dim), (cell.kv_heads, dim_v), (cell.heads, dim_v))
    q, k, v, dout = (
        torch.randn(cell.batch, cell.seq_q, *shape, device="cuda", dtype=torch.bfloat16)
        for shape in shapes
    )
    right = 0 if cell.causal else OPEN_SIDE
    call = Call(q, k, v, dim**-0.5, window_right=right)
    plans = [plan_of(group, changes, cell.causal, own_gpu()) for changes in labels]
    runs: list[Callable[[], Any]] = [functools.partial(plan.forward, call) for plan in plans]
    if pass_name == "backward":
        saved = (call, plans[0].forward(call), dout, None)
        runs = [functools.partial(plan.backward, *saved) for plan in plans]
    count = 3 if pass_name == "backward" else 2  # dq, dk and dv, or out and lse
    expected = runs[0]()[:count]
    agrees = [all(map(_close, run()[:count], expected)) for run in runs]
    times = [[gpu_milliseconds(run, budget) for run in runs] for _ in range(rounds)]
    work = cell._replace(dim=(dim + dim_v) // 2)
    return [
        f"{work.tflops(pass_name, statistics.median(column)):.0f}" if right_result else "WRONG"
        for right_result, column in zip(agrees, zip(*times, strict=True), strict=True)
    ]


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((actual - expected).norm() < 0.01 * expected.norm())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
        fromfile_prefix_chars="@",
    )
    parser.add_argument("candidates", nargs="+")
    parser.add_argument("--cells", default="", metavar="REGEX", help="searched in cells' names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--milliseconds", type=float, default=10, help="for each timing")
    parser.add_argument("--screen", type=parse_target, metavar="ARCH", help="only compile")
    arguments = parser.parse_args()
    groups = parse(arguments.candidates)
    if arguments.screen:
        screen(groups, arguments.screen)
        return
    if not torch.cuda.is_available():
        parser.error("timing needs a GPU; --screen compiles without one")
    compile_all(groups)
    for group, labels in groups.items():
        cells = cells_of(group[2], arguments.cells)
        columns = [
            time_cell(group, labels, cell, arguments.rounds, arguments.milliseconds)
            for cell in cells
        ]
        print(*group, "|", *(cell.name.partition("-")[2] for cell in cells))
        for label, row in zip(labels, zip(*columns, strict=True), strict=True):
            print(*(f"{entry:>5}" for entry in row), "", label or "(table)", flush=True)


if __name__ == "__main__":
    main()
