"""Decoding speed beside cuDNN, in TB/s of keys and values read.

    python benchmarks/decode.py [--backend sm120]

One query, 32 heads over 8, head dim 128, bf16. Each call is replayed as a CUDA graph.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable

import torch
from linear_bandwidth import copy_case, randn
from timing import gpu_milliseconds
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import fa_core as fa

HEADS, KV_HEADS, DIM, PAGE_SIZE = 32, 8, 128, 16
BATCHES = {
    "1 x 8,192": [8192],
    "1 x 131,072": [131_072],
    "16 x 8,192": [8192] * 16,
    "128 x 4,096": [4096] * 128,
    "131,072 and 63 x 512": [131_072] + [512] * 63,
}

Call = Callable[[], torch.Tensor]


def contenders(lengths: list[int], backend: str | None) -> dict[str, Call]:
    """All read the same keys. A batch of mixed lengths is paged only: cuDNN would read padding."""
    q = randn(len(lengths), 1, HEADS, DIM)
    k, v = (randn(sum(lengths), KV_HEADS, DIM) for _ in range(2))
    seqlens = torch.tensor(lengths, dtype=torch.int32, device="cuda")

    order = torch.randperm(sum(lengths) // PAGE_SIZE, device="cuda")
    pages = [x.view(-1, PAGE_SIZE, KV_HEADS, DIM)[order.argsort()] for x in (k, v)]
    rows = order.int().split([length // PAGE_SIZE for length in lengths])
    table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)

    def paged() -> torch.Tensor:
        return fa.attention_with_kvcache(q, *pages, seqlens, page_table=table, backend=backend)

    if len(set(lengths)) > 1:
        return {"paged": paged}
    caches = [x.view(len(lengths), -1, KV_HEADS, DIM) for x in (k, v)]

    def dense() -> torch.Tensor:
        return fa.attention_with_kvcache(q, *caches, seqlens, backend=backend)

    def cudnn() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            inputs = (x.transpose(1, 2) for x in (q, *caches))
            return scaled_dot_product_attention(*inputs, enable_gqa=True).transpose(1, 2)

    return {"cudnn": cudnn, "dense": dense, "paged": paged}


def captured(call: Call) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    call()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    graph.replay()
    return graph, out


def measure(lengths: list[int], backend: str | None, rounds: int) -> dict[str, list[float]]:
    """Each contender's TB/s in each round. They take turns."""
    calls = contenders(lengths, backend)  # which keep the graphs' inputs alive
    graphs = {name: captured(call) for name, call in calls.items()}
    first, *others = (out.float() for _, out in graphs.values())
    for out in others:
        if not (out - first).norm() < 0.02 * first.norm():
            raise SystemExit(f"the results differ at lengths {lengths[0]}")
    read_bytes = sum(lengths) * KV_HEADS * DIM * 2 * 2
    speeds: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(rounds):
        for name, (graph, _) in graphs.items():
            speeds[name].append(read_bytes / gpu_milliseconds(graph.replay, budget_ms=5) / 1e9)
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    copy = copy_case().terabytes_per_second()
    print(f"{torch.cuda.get_device_name()}: a copy moves {copy:.2f} TB/s")
    for label, lengths in BATCHES.items():
        speeds = measure(lengths, arguments.backend, arguments.rounds)
        base = speeds.get("cudnn", [copy] * arguments.rounds)
        unit = "cuDNN" if "cudnn" in speeds else "a copy"
        for name, own in speeds.items():
            ratio = statistics.median(a / b for a, b in zip(own, base, strict=True))
            print(f"{label:22}{name:7}{statistics.median(own):6.2f}  {ratio:.2f} x {unit}")


if __name__ == "__main__":
    main()
