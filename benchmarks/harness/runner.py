"""Takes the contenders through the cases, and records what they measure."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import math
import os
import random
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness.cases import BenchmarkCase
from harness.contenders import CONTENDERS, UnsupportedCase, WorkerSettings
from harness.grids import BenchmarkGrid
from harness.summary import CaseRecord, RunRecord
from harness.worker import ContenderError, Worker

# For each kind of turn: its share of a round's time, and the fewest turns in a round.
TURNS = {"eager_turn": (0.25, 0.5), "gpu_turn": (0.75, 3)}


def log(message: str) -> None:
    sys.stderr.write(message + "\n")


def new_record(case: BenchmarkCase) -> CaseRecord:
    return {"name": case.name, "case": case._asdict(), "results": {}, "errors": {}, "declined": {}}


def ask(worker: Worker, record: CaseRecord, method: str, argument: object) -> Any:
    """The worker's answer, or None if it fails or declines this case, now or earlier."""
    name = worker.contender
    if name not in record["errors"] and name not in record["declined"]:
        try:
            return worker.call(method, argument)
        except UnsupportedCase as reason:
            record["declined"][name] = str(reason)
        except ContenderError as error:
            record["errors"][name] = str(error)
    return None


def fill_disk_cache(worker: Worker, cases: Sequence[BenchmarkCase]) -> None:
    """Compile in several processes, of which the worker is one and will load the others' work."""
    one_per_kernel = list({case.kernel_key: case for case in cases}.values())
    count = min(len(one_per_kernel), max(1, (os.cpu_count() or 1) * 2 // 3))

    def compile_share(index: int) -> None:
        with contextlib.closing(Worker(worker.contender, worker.settings)) as extra:
            for case in one_per_kernel[index::count]:
                ask(extra if index else worker, new_record(case), "warm_up", case)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(compile_share, range(count)))


def warm_up(worker: Worker, records: dict[BenchmarkCase, CaseRecord]) -> dict[str, Any]:
    """Compile every case's kernels, and return the worker's description."""
    started = time.monotonic()
    if CONTENDERS[worker.contender].caches_on_disk and worker.settings.device == "cuda":
        fill_disk_cache(worker, list(records))
    for case, record in records.items():
        ask(worker, record, "warm_up", case)
    log(f"{worker.contender}: warmed up after {time.monotonic() - started:.0f} s")
    with contextlib.suppress(ContenderError):  # each case reports it
        return worker.call("describe")
    return {"machine": {}, "version": None}


def differences(samples: dict[str, dict[str, list[float]]]) -> dict[str, dict[str, float]]:
    """For each pair of contenders, how far apart their results are, as shares of the norm."""
    return {
        f"{first} and {second}": {
            tensor: math.dist(values, samples[second][tensor]) / (math.hypot(*values) or 1)
            for tensor, values in samples[first].items()
            if tensor in samples[second]
        }
        for first, second in itertools.combinations(samples, 2)
    }


def turn_order(workers: list[Worker], at_least: float, each_ms: float) -> Iterator[Worker]:
    """All workers in a new random order, again and again, until each has had about `each_ms`."""
    deadline = time.monotonic() + len(workers) * each_ms / 1e3
    for turn in itertools.count():
        if turn >= at_least and time.monotonic() >= deadline:
            return
        yield from random.sample(workers, len(workers))


def measure(
    case: BenchmarkCase, record: CaseRecord, workers: list[Worker], rounds: int, round_ms: float
) -> None:
    """Fill in the record. The contenders' nth times of a clock were taken side by side."""
    entered = {w.contender: entry for w in workers if (entry := ask(w, record, "enter", case))}
    times = {name: {p: {} for p in entry["passes"]} for name, entry in entered.items()}
    for pass_name, (method, (share, at_least)) in itertools.product(case.passes, TURNS.items()):
        taking_part = [w for w in workers if pass_name in times.get(w.contender, ())]
        if not taking_part:
            continue
        for worker in turn_order(taking_part, rounds * at_least, rounds * round_ms * share):
            for clock, milliseconds in (ask(worker, record, method, pass_name) or {}).items():
                times[worker.contender][pass_name].setdefault(clock, []).append(milliseconds)

    finished = {name: entry for name, entry in entered.items() if name not in record["errors"]}
    for name, entry in finished.items():
        record["results"][name] = {"milliseconds": times[name], "peak_bytes": entry["peak_bytes"]}
    record["differences"] = differences({name: x["samples"] for name, x in finished.items()})


def run_grid(
    grid: BenchmarkGrid, settings: WorkerSettings, rounds: int, round_ms: float
) -> Iterator[RunRecord]:
    """Yield the run so far after each case. With no rounds, results are only compared."""
    records = {case: new_record(case) for case in grid.cases}
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(contextlib.closing(Worker(name, settings)))
            for name in grid.contenders
        ]
        with ThreadPoolExecutor(len(workers)) as pool:
            described = list(pool.map(warm_up, workers, itertools.repeat(records)))
        run: RunRecord = {
            "date": datetime.date.today().isoformat(),
            "machine": next((x["machine"] for x in described if x["machine"]), {}),
            "contenders": {
                n: x["version"] for n, x in zip(grid.contenders, described, strict=True)
            },
            "rounds": rounds,
            "milliseconds_per_round": round_ms,
            "unit": grid.unit,
            "clocks": grid.clocks,
            "cases": [],
        }
        for case, record in records.items():
            work = case.flops if grid.unit == "TFLOP/s" else case.moved_bytes
            record["work"] = {pass_name: work(pass_name) for pass_name in case.passes}
            measure(case, record, workers, rounds, round_ms)
            run["cases"].append(record)
            log(f"measured {case.name}")
            yield run


def measure_errors(
    cases: Sequence[BenchmarkCase], contenders: Sequence[str], settings: WorkerSettings
) -> list[CaseRecord]:
    """A record for each case, whose results are the contenders' errors against float64."""
    records = [new_record(case) for case in cases]

    def measure_one(name: str) -> None:
        with contextlib.closing(Worker(name, settings)) as worker:
            for case, record in zip(cases, records, strict=True):
                if errors := ask(worker, record, "errors", case):
                    record["results"][name] = errors

    with ThreadPoolExecutor(len(contenders)) as pool:
        list(pool.map(measure_one, contenders))
    return records
