"""The host's time for a small eager call without gradients, in turns with PyTorch's SDPA.

python benchmarks/host_time.py
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

import fa_core as fa

CALLS, ROUNDS = 200, 25  # few enough calls that the GPU's queue never fills


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.perf_counter() - start) / CALLS


def main() -> None:
    q, k, v = (torch.randn(1, 128, 8, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    calls = {
        "fa": lambda: fa.attention(q, k, v, causal=True),
        "SDPA": lambda: scaled_dot_product_attention(*heads_first, is_causal=True),
    }
    # The first round compiles.
    _, *rounds = ([microseconds(call) for call in calls.values()] for _ in range(1 + ROUNDS))
    for name, times in zip(calls, zip(*rounds, strict=True), strict=True):
        print(f"{name:5}{statistics.median(times):6.1f} us")
    print(f"fa takes {statistics.median(ours / sdpa for ours, sdpa in rounds):.2f} x SDPA's time")


if __name__ == "__main__":
    main()
