"""A call's time in milliseconds: on the GPU from a cold L2, in an eager loop, and on the host."""

import statistics
import time
from collections.abc import Callable

import torch

FLUSH_BYTES = 256 << 20  # several times any L2
FLUSH_MS = 0.1
CYCLES_PER_MS = 2_000_000
GPU_TURN_MS, EAGER_TURN_MS = 2, 8
MAX_CALLS = 200  # few enough that the GPU's queue never fills


class TurnTimer:
    """Times a compiled call in short turns, which it sizes by the call's last eager loop."""

    def __init__(self, call: Callable[[], object], device: str) -> None:
        self.call = self.gpu_call = call  # the latter may be replaced by a graph's replay
        self.device = torch.get_device_module(device)
        self._loop(1)

    def eager_turn(self) -> dict[str, float]:
        self._loop(_calls(EAGER_TURN_MS / self.eager_ms, at_least=2))
        return {"eager": self.eager_ms, "host": self.host_ms}

    def gpu_turn(self) -> dict[str, float]:
        if self.device is torch.cpu:
            return {"GPU": self._loop(1)}
        calls = _calls(GPU_TURN_MS / (self.eager_ms + FLUSH_MS), at_least=1)
        return {"GPU": _median_on_gpu(self.gpu_call, calls, 0.5 + 2 * calls * self.host_ms)}

    def _loop(self, calls: int) -> float:
        self.device.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            self.call()
        queued = time.perf_counter()
        self.device.synchronize()
        self.eager_ms = 1e3 * (time.perf_counter() - start) / calls
        self.host_ms = 1e3 * (queued - start) / calls
        return self.eager_ms


def gpu_milliseconds(call: Callable[[], object], budget_ms: float = 30) -> float:
    """The median time of a compiled call in one long turn of about `budget_ms`."""
    calls = _calls(budget_ms / max(_median_on_gpu(call, 1, 1), 1e-3), at_least=3)
    return _median_on_gpu(call, calls, 1)


def _calls(wanted: float, at_least: int) -> int:
    return min(max(round(wanted), at_least), MAX_CALLS)


def _median_on_gpu(call: Callable[[], object], calls: int, head_start_ms: float) -> float:
    """The GPU waits while the host gets ahead. A call counts if all of it was queued in time."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    for factor in (1, 4, 16, 128):
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
        queued_in_time = []
        torch.cuda._sleep(round(factor * head_start_ms * CYCLES_PER_MS))
        for start, end in events:
            flush.zero_()
            start.record()
            call()
            end.record()
            if not start.query():
                queued_in_time.append((start, end))
        torch.cuda.synchronize()
        if 2 * len(queued_in_time) > calls:
            return statistics.median(start.elapsed_time(end) for start, end in queued_in_time)
    raise RuntimeError("the host cannot queue this call ahead of the GPU; does it synchronise?")
