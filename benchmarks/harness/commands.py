"""The command lines of timing and of accuracy."""

import argparse
import contextlib
import datetime
import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.cases import BenchmarkCase
from harness.contenders import BASELINE, CONTENDERS, OURS, WorkerSettings
from harness.grids import GRIDS
from harness.runner import measure, new_record, record_errors, warm_up
from harness.summary import CaseRecord, disagreements, error_lines, problems, text_tables
from harness.worker import Worker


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
    add("--rounds", type=int, default=6, help="default %(default)s; 0 only compares results")
    add("--ms", type=float, default=30, help="each contender's time in a round (default 30)")
    add("--output", type=Path, default=Path("build/benchmarks"), metavar="DIR")
    return parser


@contextlib.contextmanager
def _workers_after(
    job: Callable[..., None],
    options: argparse.Namespace,
    cases: Sequence[BenchmarkCase],
    contenders: Sequence[str],
) -> Iterator[tuple[list[Worker], dict[BenchmarkCase, CaseRecord]]]:
    """The chosen contenders and the chosen cases' records, once all have done `job` on them."""
    chosen = [case for case in cases if re.search(options.cells, case.name)]
    if not chosen:
        sys.exit(f"--cells matches none of: {' '.join(case.name for case in cases)}")
    records = {x: new_record(x) for x in (c.for_smoke() if options.smoke else c for c in chosen)}
    names = [*(options.contenders or contenders), *([BASELINE] if options.baseline else [])]
    device = "cpu" if options.smoke else options.device
    settings = WorkerSettings(device, options.timeout, options.backend, options.baseline)
    workers = [Worker(name, settings) for name in dict.fromkeys(names)]
    try:
        with ThreadPoolExecutor(len(workers)) as pool:
            list(pool.map(lambda worker: job(worker, records), workers))
        yield workers, records
    finally:
        for worker in workers:
            worker.close()


def _work(case: BenchmarkCase, unit: str) -> dict[str, float]:
    count = case.flops if unit == "TFLOP/s" else case.moved_bytes
    return {name: count(name) for name in case.passes}


def time_grid(options: argparse.Namespace, cases: Sequence[BenchmarkCase] = ()) -> int:
    """Time the grid, or these cases in its place. Return 1 if fa fails or contenders disagree."""
    grid = GRIDS[options.grid]
    cases, started, done = cases or grid.cases, time.monotonic(), []
    options.output.mkdir(parents=True, exist_ok=True)
    json_file = options.output / f"{'-'.join(filter(None, (options.grid, options.backend)))}.json"
    with _workers_after(warm_up, options, cases, grid.contenders) as (workers, records):
        run = {
            "date": datetime.date.today().isoformat(),
            "machine": next((w.description["machine"] for w in workers if w.description), {}),
            "contenders": {w.name: w.description.get("version") for w in workers},
            **{key: getattr(options, key) for key in ("grid", "rounds", "ms")},
            "unit": grid.unit,
            "second unit": grid.second_unit,
            "clocks": grid.clocks,
            "cases": done,
        }
        for case, record in records.items():
            print(f"{time.monotonic() - started:4.0f} s: measuring {case.name}", file=sys.stderr)
            measure(case, record, workers, options.rounds, options.ms)
            units = {"work": grid.unit, "second work": grid.second_unit}
            done.append(record | {key: _work(case, unit) for key, unit in units.items() if unit})
            json_file.write_text(json.dumps(run) + "\n")  # an interrupted run keeps this

    every_gap = [line for record in done for line in disagreements(record, above=-1)]
    print(*(text_tables(run) if options.rounds else every_gap), *problems(done), sep="\n")
    device = run["machine"].get("device", "no device")
    print(f"{device}, {time.monotonic() - started:.0f} s; every timing and error: {json_file}")
    needed = {OURS} if options.rounds else set(run["contenders"])  # a comparison needs them all
    return int(any(needed & set(record["errors"]) or disagreements(record) for record in done))


def print_errors(options: argparse.Namespace, cases: Sequence[BenchmarkCase]) -> int:
    """Print the errors against float64. Return 1 if fa fails in a case."""
    with _workers_after(record_errors, options, cases, [OURS]) as (workers, records):
        done = list(records.values())
    print(*error_lines(done, [worker.name for worker in workers]), *problems(done), sep="\n")
    return int(any(OURS in record["errors"] for record in done))
