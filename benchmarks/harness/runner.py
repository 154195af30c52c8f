"""Takes the contenders through the cases, and records what they measure."""

import contextlib
import itertools
import math
import os
import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness.cases import BenchmarkCase
from harness.contenders import CONTENDERS, UnsupportedCase
from harness.summary import CaseRecord
from harness.worker import ContenderError, Worker

# For each clock: its share of a round's time, and the fewest turns in a round.
TURNS = {"eager": (0.25, 0.5), "GPU": (0.75, 3)}


def new_record(case: BenchmarkCase) -> CaseRecord:
    return {"name": case.name, "case": case._asdict(), "results": {}, "errors": {}, "declined": {}}


def ask(worker: Worker, record: CaseRecord, method: str, *arguments: object) -> Any:
    """The worker's answer, or None if it fails or declines this case, now or earlier."""
    name = worker.name
    if name not in record["errors"] and name not in record["declined"]:
        try:
            return worker.call(method, *arguments)
        except UnsupportedCase as reason:
            record["declined"][name] = str(reason)
        except ContenderError as error:
            record["errors"][name] = str(error)
    return None


def fill_disk_cache(worker: Worker, cases: Sequence[BenchmarkCase]) -> None:
    """Compile in several processes, of which the worker is one and will load the others' work."""
    if not CONTENDERS[worker.name].caches_on_disk or worker.settings.device != "cuda":
        return
    one_per_kernel = list({case.kernel_key(): case.for_compiling() for case in cases}.values())
    count = min(len(one_per_kernel), max(1, (os.cpu_count() or 1) * 2 // 3))

    def compile_share(index: int) -> None:
        with contextlib.closing(Worker(worker.name, worker.settings)) as extra:
            for case in one_per_kernel[index::count]:
                ask(extra if index else worker, new_record(case), "warm_up", case)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(compile_share, range(count)))


def warm_up(worker: Worker, records: dict[BenchmarkCase, CaseRecord]) -> None:
    fill_disk_cache(worker, list(records))
    for case, record in records.items():
        ask(worker, record, "warm_up", case)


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
    entered = {w.name: entry for w in workers if (entry := ask(w, record, "enter", case))}
    series = {name: {"peak bytes": [x["peak"]] if x["peak"] else []} for name, x in entered.items()}
    for pass_name, (clock, (share, at_least)) in itertools.product(case.passes, TURNS.items()):
        ready = [w for w in workers if w.name in entered and pass_name in entered[w.name]["passes"]]
        for worker in turn_order(ready, rounds * at_least, rounds * round_ms * share):
            for key, time_ms in (ask(worker, record, "time", pass_name, clock) or {}).items():
                series[worker.name].setdefault(f"{pass_name} {key} ms", []).append(time_ms)

    finished = [name for name in entered if name not in record["errors"]]
    record["results"] = {name: series[name] for name in finished}
    # Each library drops other weights, and "plain" leaves the modifier out.
    modifier = getattr(case, "modifier", "")
    alike = [x for x in finished if modifier != "dropout" and not (modifier and x == "plain")]
    record["differences"] = differences({name: entered[name]["samples"] for name in alike})


def record_errors(worker: Worker, records: dict[BenchmarkCase, CaseRecord]) -> None:
    """Make the contender's errors against float64 its results."""
    fill_disk_cache(worker, list(records))
    for case, record in records.items():
        if errors := ask(worker, record, "errors", case):
            record["results"][worker.name] = errors
