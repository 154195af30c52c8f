"""Time fa's forward and backward in turns with its peers, and compare their peak memory.

A card's speed drifts with its power state, so each cell is timed in several rounds, in an order
that rotates. The exit status is 1 if fa fails in a cell or if two contenders disagree.
"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import itertools
import json
import math
import os
import re
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from contenders import BACKEND_VARIABLE, CONTENDERS, OURS
from grid import GRID, GRIDS, PASSES, Cell
from summary import Record, Run, problems, text_table
from worker import ContenderError, Worker

# Right bf16 results differ by about 0.5% of their norm.
AGREEMENT = 0.02


def warm_up(worker: Worker, cells: Sequence[Cell]) -> dict[Cell, str]:
    """Compile the cells' kernels, and return the errors of those that failed."""
    errors = {}
    for cell in cells:
        try:
            worker.call("warm_up", cell)
        except ContenderError as error:
            errors[cell] = str(error)
    return errors


def fill_disk_cache(worker: Worker, cells: Sequence[Cell]) -> None:
    """Compile in several processes, of which the worker is one and will load the others' work."""
    kinds = {(c.dim, c.causal, c.heads // c.kv_heads, c.window, c.packed): c for c in cells}
    one_per_kernel = list(kinds.values())
    count = min(len(one_per_kernel), max(1, (os.cpu_count() or 1) * 2 // 3))

    def compile_share(index: int) -> None:
        if index == 0:
            warm_up(worker, one_per_kernel[::count])
            return
        with contextlib.closing(Worker(worker.contender, worker.device, worker.timeout_s)) as extra:
            warm_up(extra, one_per_kernel[index::count])

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(compile_share, range(count)))


def prepare(worker: Worker, cells: Sequence[Cell]) -> dict[Cell, str]:
    started = time.monotonic()
    if CONTENDERS[worker.contender].caches_on_disk:
        fill_disk_cache(worker, cells)
    errors = warm_up(worker, cells)
    ready, seconds = len(cells) - len(errors), time.monotonic() - started
    log(f"{worker.contender}: {ready} of {len(cells)} cells ready after {seconds:.0f} s")
    return errors


def disagreements(samples: dict[str, dict[str, list[float]]]) -> list[str]:
    found = []
    for first, second in itertools.combinations(samples, 2):
        gaps = {
            tensor: math.dist(values, samples[second][tensor]) / (math.hypot(*values) or 1)
            for tensor, values in samples[first].items()
        }
        wide = [f"{tensor} by {gap:.1%}" for tensor, gap in gaps.items() if not gap <= AGREEMENT]
        if wide:
            found.append(f"{first} and {second} disagree: {', '.join(wide)}")
    return found


def turn_order(names: list[str], round_index: int) -> list[str]:
    """Rotated, and mirrored on every other lap, so that nobody always follows the same rival."""
    lap, first = divmod(round_index, len(names))
    order = names[first:] + names[:first]
    return order[::-1] if lap % 2 else order


def measure(
    cell: Cell, workers: dict[str, Worker], errors: dict[str, str], rounds: int, budget_ms: float
) -> Record:
    """Time the contenders that are not in `errors`. One that fails now is added to it."""

    def ask(name: str, method: str, *arguments: object) -> Any:
        if name not in errors:
            try:
                return workers[name].call(method, *arguments)
            except ContenderError as error:
                errors[name] = str(error)
        return None

    names = list(workers)
    entered = {name: ask(name, "enter", cell) for name in names}
    times: dict[str, dict[str, list[float]]] = {name: {p: [] for p in PASSES} for name in names}
    for pass_name, round_index in itertools.product(PASSES, range(rounds)):
        for name in turn_order(names, round_index):
            times[name][pass_name].append(ask(name, "time", pass_name, budget_ms))

    finished = [name for name in names if name not in errors]
    return {
        "cell": cell._asdict(),
        "results": {
            name: {"milliseconds": times[name], "peak_bytes": entered[name]["peak_bytes"]}
            for name in finished
        },
        "errors": errors,
        "disagreements": disagreements({name: entered[name]["samples"] for name in finished}),
    }


def start_run(workers: dict[str, Worker], options: argparse.Namespace) -> Run:
    run: Run = {
        "date": datetime.date.today().isoformat(),
        "machine": {},
        "contenders": dict.fromkeys(workers),  # their versions
        "rounds": options.rounds,
        "milliseconds_per_timing": options.ms,
        "cells": [],
    }
    for name, worker in workers.items():
        with contextlib.suppress(ContenderError):  # each cell will report it
            description = worker.call("describe")
            run["machine"], run["contenders"][name] = description["machine"], description["version"]
    return run


def benchmark(cells: Sequence[Cell], options: argparse.Namespace, json_file: Path) -> Run:
    device = "cpu" if options.smoke else "cuda"
    workers = {name: Worker(name, device, options.timeout) for name in options.contenders}
    try:
        with ThreadPoolExecutor(len(workers)) as pool:
            pending = {name: pool.submit(prepare, w, cells) for name, w in workers.items()}
        unready = {name: future.result() for name, future in pending.items()}
        run = start_run(workers, options)
        for cell in cells:
            errors = {name: failed[cell] for name, failed in unready.items() if cell in failed}
            run["cells"].append(measure(cell, workers, errors, options.rounds, options.ms))
            json_file.write_text(json.dumps(run, indent=1) + "\n")  # an interrupted run keeps this
            log(f"timed {cell.name}")
        return run
    finally:
        for worker in workers.values():
            worker.close()


def log(message: str) -> None:
    sys.stderr.write(message + "\n")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--contenders", nargs="+", choices=list(CONTENDERS), default=[OURS, "fa4", "cudnn"])
    add("--backend", help="force this backend of fa")
    add("--grid", choices=list(GRIDS), default="training")
    add("--cells", default="", metavar="REGEX", help=f"searched in names like {GRID[-3].name}")
    add("--rounds", type=int, default=6, help="turns for each contender in each cell (default 6)")
    add("--ms", type=float, default=30, help="milliseconds for each turn (default 30)")
    add("--timeout", type=float, default=90, help="seconds until a contender counts as hung")
    add("--output", type=Path, default=Path("build/benchmarks"), metavar="DIR")
    add("--smoke", action="store_true", help="try the driver on the CPU, with tiny shapes")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def main() -> int:
    options = parse_options()
    grid = GRIDS[options.grid]
    cells = [cell for cell in grid if re.search(options.cells, cell.name)]
    if not cells:
        sys.exit(f"--cells matches none of: {' '.join(cell.name for cell in grid)}")
    if options.smoke:
        cells = [cell._replace(seq=cell.seq // 256, batch=1) for cell in cells]
    options.output.mkdir(parents=True, exist_ok=True)
    json_file = options.output / f"{options.grid}.json"
    if options.backend:
        os.environ[BACKEND_VARIABLE] = options.backend
        json_file = json_file.with_stem(f"{options.grid}-{options.backend}")

    started = time.monotonic()
    run = benchmark(cells, options, json_file)
    print(text_table(run), *problems(run), sep="\n")
    device = run["machine"].get("device", "no device")
    print(f"{device}, {time.monotonic() - started:.0f} s; every timing and error: {json_file}")
    return int(any(OURS in r["errors"] or r["disagreements"] for r in run["cells"]))


if __name__ == "__main__":
    sys.exit(main())
