"""The device time of a call, from a cold L2 and without the host's time."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

FLUSH_BYTES = 256 << 20  # several times any L2
MIN_REPETITIONS, MAX_REPETITIONS = 3, 200
# In GPU cycles; the first is about a millisecond.
HEAD_STARTS = (2_000_000, 20_000_000, 200_000_000)


def gpu_milliseconds(call: Callable[[], object], budget_ms: float = 30) -> float:
    """The median time of `call`, repeated for about `budget_ms`. It must already be compiled."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    ((estimate, _),) = _repeat(call, 1, flush, HEAD_STARTS[0])
    repetitions = _repetitions(budget_ms, estimate)
    for head_start in HEAD_STARTS:
        timings = _repeat(call, repetitions, flush, head_start)
        gapless = [milliseconds for milliseconds, queued_ahead in timings if queued_ahead]
        if 2 * len(gapless) > repetitions:
            return statistics.median(gapless)
    raise RuntimeError("the host cannot queue this call ahead of the GPU; does it synchronise?")


def cpu_milliseconds(call: Callable[[], object], budget_ms: float = 30) -> float:
    """The same by the wall clock, to try a benchmark without a GPU."""

    def once() -> float:
        start = time.perf_counter()
        call()
        return 1e3 * (time.perf_counter() - start)

    return statistics.median(once() for _ in range(_repetitions(budget_ms, once())))


def _repetitions(budget_ms: float, estimate_ms: float) -> int:
    return min(max(round(budget_ms / max(estimate_ms, 1e-3)), MIN_REPETITIONS), MAX_REPETITIONS)


def _repeat(
    call: Callable[[], object], repetitions: int, flush: torch.Tensor, head_start: int
) -> list[tuple[float, bool]]:
    """Each repetition's time, and whether all of it was queued before the GPU began it."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repetitions)]
    queued_ahead = []
    torch.cuda._sleep(head_start)
    for start, end in events:
        flush.zero_()
        start.record()
        call()
        end.record()
        queued_ahead.append(not start.query())
    torch.cuda.synchronize()
    times = (start.elapsed_time(end) for start, end in events)
    return list(zip(times, queued_ahead, strict=True))
