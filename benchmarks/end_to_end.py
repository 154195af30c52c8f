"""Time whole models on fa in turns with stock SDPA, eager and compiled.

The exit status is 1 if a case fails, if the contenders' results differ, or if the GPU's profile
shows that a contender ran other attention kernels than its own.
"""

import argparse
import gc
import itertools
import json
import statistics
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from harness.profiles import attention_milliseconds, kernel_milliseconds
from harness.workloads import TINY, USUAL, WORKLOADS, ModelSize, Step

from fa_core.integrations import sdpa

CONTENDERS = ("sdpa", "fa")
MODES = ("eager", "compiled")
AGREEMENT = 0.05  # as a share of the result's norm, after several layers in bf16
ROW = "{:<21}{:<6}{:>9}{:>9}{:>14}{:>7}"


class Turn(NamedTuple):
    wall_ms: float
    gpu_ms: float  # the sum over kernels and copies, so without the GPU's idle time
    attention_ms: float


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(USUAL))
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--layers", type=int, help=f"of each model (default {ModelSize().layers})")
    add("--rounds", type=int, default=4, help="each contender's turns (default %(default)s)")
    add("--ms", type=float, default=200, help="the least timed work in a turn (default 200)")
    add("--compiler", default="inductor", help="the backend of torch.compile")
    add("--output", type=Path, default=Path("build/benchmarks"), metavar="DIR")
    add("--smoke", action="store_true", help="try the command on the CPU, with tiny models")
    options = parser.parse_args(argv)
    if options.rounds < 1 or (options.layers is not None and options.layers < 1):
        parser.error("--rounds and --layers must be at least 1")
    if not options.smoke and not torch.cuda.is_available():
        parser.error("there is no GPU: pass --smoke")
    return options


def wall_milliseconds(step: Step, device: str, at_least_ms: float) -> float:
    """The median of steps that each wait for the device, after one that is not timed."""
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < at_least_ms:
        start = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def measure(steps: dict[str, Step], device: str, options: argparse.Namespace) -> dict[str, Any]:
    stock, ours = (steps[name]().float() for name in CONTENDERS)
    turns: dict[str, list[Turn]] = {name: [] for name in CONTENDERS}
    kernels = {}
    for number in range(options.rounds):
        # The order alternates, so that a drift in the card's speed favours neither.
        for name in CONTENDERS if number % 2 else reversed(CONTENDERS):
            wall = wall_milliseconds(steps[name], device, options.ms)
            kernels[name] = kernel_milliseconds(steps[name], device)
            attention = sum(attention_milliseconds(kernels[name]).values())
            turns[name].append(Turn(wall, sum(kernels[name].values()), attention))
    return {
        "difference": ((ours - stock).norm() / stock.norm()).item(),
        "turns": {name: [turn._asdict() for turn in turns[name]] for name in CONTENDERS},
        "attention ran on": {x: list(attention_milliseconds(kernels[x])) for x in CONTENDERS},
        "kernels": kernels,
    }


def problems(record: dict[str, Any], device: str) -> list[str]:
    found = []
    if not record["difference"] <= AGREEMENT:
        found.append(f"the results differ by {record['difference']:.1%}")
    for name, ran_on in record["attention ran on"].items():
        if device == "cuda" and ran_on != [name]:  # the SDPA hook leaves the CPU alone
            found.append(f"{name}'s profile has the attention kernels of {ran_on or 'neither'}")
    return found


def rows(case: str, record: dict[str, Any]) -> list[str]:
    """Each contender's medians, and our speed over SDPA's in turns taken side by side."""
    lines, turns = [], record["turns"]
    for name in CONTENDERS:
        medians = Turn(*(statistics.median(x[key] for x in turns[name]) for key in Turn._fields))
        share = f"{medians.attention_ms / medians.gpu_ms:.1%}"
        lines.append(ROW.format(case, name, *(f"{ms:.2f}" for ms in medians), share))
    pairs = list(zip(turns["sdpa"], turns["fa"], strict=True))
    ratios = (
        [stock[key] / ours[key] for stock, ours in pairs if ours[key]] for key in Turn._fields
    )
    speeds = (f"{statistics.median(x):.2f}x" if x else "-" for x in ratios)
    return [*lines, ROW.format(case, "speed", *speeds, "")]


def run_case(workload: str, mode: str, options: argparse.Namespace) -> dict[str, Any]:
    size = TINY if options.smoke else ModelSize()
    size = size._replace(layers=options.layers or size.layers)
    compiler = options.compiler if mode == "compiled" else None
    try:
        steps = {name: WORKLOADS[workload](size, name == "fa", compiler) for name in CONTENDERS}
        record = measure(steps, size.device, options)
    except RuntimeError as error:  # such as a compiler's failure; the other cases still count
        traceback.print_exc()
        return {"problems": [repr(error)]}
    finally:
        sdpa.unregister()
        torch.compiler.reset()
    return {**record, "size": size._asdict(), "problems": problems(record, size.device)}


def main(argv: Sequence[str] | None = None) -> int:
    options, started, cases = parse(argv), time.monotonic(), {}
    options.output.mkdir(parents=True, exist_ok=True)
    json_file = options.output / "end-to-end.json"
    device = "CPU" if options.smoke else torch.cuda.get_device_name()
    run = {"device": device, "torch": torch.__version__, "transformers": transformers.__version__}
    gc.freeze()  # `generate_batch` ends with a collection, which would walk every imported module
    for workload, mode in itertools.product(options.workloads, options.modes):
        case = f"{workload}, {mode}"
        print(f"{time.monotonic() - started:4.0f} s: measuring {case}", file=sys.stderr)
        cases[case] = run_case(workload, mode, options)
        json_file.write_text(json.dumps(run | {"cases": cases}) + "\n")  # kept if interrupted
        gc.collect()  # a model and its manager refer to each other
    gc.unfreeze()

    print(ROW.format("", "", "wall ms", "GPU ms", "attention ms", "share"))
    for case, record in cases.items():
        if "turns" in record:
            print(*rows(case, record), sep="\n")
    failures = [f"{case}: {x}" for case, record in cases.items() for x in record["problems"]]
    seconds = time.monotonic() - started
    print(*failures, f"{device}, {seconds:.0f} s; every turn and kernel: {json_file}", sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
