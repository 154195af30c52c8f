"""Seconds until a first forward and backward have run, in a new process with empty caches."""

import os
import re
import tempfile
import time
from typing import Any

from harness.cases import AttentionCase
from harness.commands import common_parser
from harness.contenders import WorkerSettings
from harness.measurements import Measurements
from harness.worker import Worker

CASES = [AttentionCase(dim, 8, 2, True, 2048) for dim in (64, 128, 256)]


class _WithDsl(Measurements):
    def __init__(self, *setup: Any) -> None:
        super().__init__(*setup)
        if self.on_gpu:  # importing flash-attn-4 includes it, and importing fa does not
            import cutlass.cute  # noqa: F401


def first_step_seconds(name: str, settings: WorkerSettings, case: AttentionCase) -> float:
    """Starting the process and importing the library and the DSL are left out."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(FA_CACHE_DIR=cache, FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="0")
        worker = Worker(name, settings, _WithDsl)
        try:
            worker.call("describe")
            start = time.perf_counter()
            worker.call("warm_up", case)
            return time.perf_counter() - start
        finally:
            worker.close()


if __name__ == "__main__":
    options = common_parser(__doc__).parse_args()
    device = "cpu" if options.smoke else options.device
    settings = WorkerSettings(device, options.timeout, options.backend, options.baseline)
    names = [*(options.contenders or ["fa", "fa4"]), *["baseline"] * bool(options.baseline)]
    for case in (case for case in CASES if re.search(options.cells, case.name)):
        sized = case.for_smoke() if options.smoke else case
        print(case.name, *(f"{x} {first_step_seconds(x, settings, sized):.1f} s" for x in names))
