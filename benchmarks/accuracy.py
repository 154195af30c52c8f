"""Each library's error against float64, in thousandths of the result's norm.

python benchmarks/accuracy.py
"""

from __future__ import annotations

import argparse
import contextlib
from concurrent.futures import ThreadPoolExecutor

from contenders import CONTENDERS, OURS
from grid import TRAINED, Cell
from worker import Worker

CELLS = [
    *(Cell(dim, 4, 4, True, 4096, 1) for dim in (64, 128, 256)),
    TRAINED,
    *(Cell(128, 2, 2, True, 2304, 1, values=f"times:{n}") for n in (3, 30, 300, 3000, 30_000)),
    *(Cell(128, 2, 2, False, 2304, 1, values=f"last-key-ahead:{n}") for n in (7, 10, 13)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--contenders", nargs="+", choices=list(CONTENDERS), default=[OURS, "fa4", "cudnn", "fa2"])
    add("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()

    def measure(name: str) -> list[dict[str, float]]:
        with contextlib.closing(Worker(name, options.device, timeout_s=120)) as worker:
            return [worker.call("errors", cell) for cell in CELLS]

    with ThreadPoolExecutor() as pool:
        for name, rows in zip(
            options.contenders, pool.map(measure, options.contenders), strict=True
        ):
            for cell, errors in zip(CELLS, rows, strict=True):
                figures = "  ".join(f"{key} {1e3 * error:.3g}" for key, error in errors.items())
                print(f"{cell.name:40}{CONTENDERS[name].label:18}{figures}")


if __name__ == "__main__":
    main()
