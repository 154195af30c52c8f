"""The command lines of timing and of accuracy."""

from __future__ import annotations

import argparse
import json
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from harness.cases import BenchmarkCase
from harness.contenders import BASELINE, CONTENDERS, OURS, WorkerSettings
from harness.grids import GRIDS
from harness.runner import measure_errors, run_grid
from harness.summary import disagreements, error_lines, problems, text_tables


def _checkout(text: str) -> Path:
    if not Path(text, "packages/fa-core/src").is_dir():
        raise argparse.ArgumentTypeError(f"{text} holds no packages/fa-core/src")
    return Path(text).resolve()


def common_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--contenders", nargs="+", choices=[name for name in CONTENDERS if name != BASELINE])
    add("--baseline", type=_checkout, metavar="DIR", help="add another checkout of fa")
    add("--backend", help="force this backend of fa")
    add("--cells", default="", metavar="REGEX", help="searched in the cases' names")
    add("--timeout", type=float, default=90, help="seconds until a contender counts as hung")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--smoke", action="store_true", help="try the command on the CPU, with tiny shapes")
    return parser


def timing_parser(description: str, grid: str) -> argparse.ArgumentParser:
    parser = common_parser(description)
    add = parser.add_argument
    add("--grid", choices=list(GRIDS), default=grid)
    add(
        "--rounds", type=int, default=6, help="for each pass (default %(default)s); 0 only compares"
    )
    add("--ms", type=float, default=30, help="each contender's time in a round (default 30)")
    add("--output", type=Path, default=Path("build/benchmarks"), metavar="DIR")
    return parser


def _selection(
    options: argparse.Namespace, cases: Sequence[BenchmarkCase], contenders: Sequence[str]
) -> tuple[list[BenchmarkCase], list[str], WorkerSettings]:
    chosen = [case for case in cases if re.search(options.cells, case.name)]
    if not chosen:
        sys.exit(f"--cells matches none of: {' '.join(case.name for case in cases)}")
    if options.smoke:
        chosen = [case.for_smoke() for case in chosen]
    names = [*(options.contenders or contenders), *([BASELINE] if options.baseline else [])]
    device = "cpu" if options.smoke else options.device
    settings = WorkerSettings(device, options.timeout, options.backend, options.baseline)
    return chosen, list(dict.fromkeys(names)), settings


def time_grid(options: argparse.Namespace, cases: Sequence[BenchmarkCase] = ()) -> int:
    """Time the grid, or these cases in its place. Return 1 if fa fails or contenders disagree."""
    grid, started = GRIDS[options.grid], time.monotonic()
    cases, names, settings = _selection(options, cases or grid.cases, grid.contenders)
    grid = grid._replace(cases=cases, contenders=names)
    options.output.mkdir(parents=True, exist_ok=True)
    suffix = f"-{options.backend}" if options.backend else ""
    json_file = options.output / f"{options.grid}{suffix}.json"
    for run in run_grid(grid, settings, options.rounds, options.ms):
        # After each case, so that an interrupted run keeps it.
        json_file.write_text(json.dumps({"grid": options.grid, **run}) + "\n")

    records = run["cases"]
    every_gap = [line for record in records for line in disagreements(record, above=-1)]
    device = run["machine"].get("device", "no device")
    end = f"{device}, {time.monotonic() - started:.0f} s; every timing and error: {json_file}"
    print(*(text_tables(run) if options.rounds else every_gap), *problems(records), end, sep="\n")
    return int(any(OURS in record["errors"] or disagreements(record) for record in records))


def print_errors(
    options: argparse.Namespace, cases: Sequence[BenchmarkCase], contenders: Sequence[str]
) -> int:
    """Print the errors against float64. Return 1 if fa fails in a case."""
    cases, names, settings = _selection(options, cases, contenders)
    records = measure_errors(cases, names, settings)
    print(*error_lines(records, names), *problems(records), sep="\n")
    return int(any(OURS in record["errors"] for record in records))
