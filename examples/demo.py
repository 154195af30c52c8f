"""Causal grouped-query attention, forward and backward: checked against float64, then timed."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import fa_core as fa

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

BATCH, HEADS, KV_HEADS, DIM = 2, 16, 4, 128


def fa_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return fa.attention(q, k, v, causal=True)


def plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * DIM**-0.5
    future = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(future, -torch.inf).softmax(-1), v)


def random_tensors(seq: int, device: str) -> list[Tensor]:
    """q, k, v and the gradient of the output."""
    return [
        torch.randn(BATCH, seq, heads, DIM, dtype=torch.bfloat16, device=device, requires_grad=True)
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    ]


def train_step(attention: Attention, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    q, k, v, dout = tensors
    out = attention(q, k, v)
    return out.detach(), *torch.autograd.grad(out, (q, k, v), dout)


def is_accurate(tensors: Sequence[Tensor]) -> bool:
    """Whether each result is at most twice as far from float64 as plain PyTorch's."""
    results = zip(
        ("out", "dq", "dk", "dv"),
        train_step(fa_attention, tensors),
        train_step(plain_attention, tensors),
        train_step(plain_attention, [x.double() for x in tensors]),
        strict=True,
    )
    accurate = True
    for name, ours, plain, exact in results:
        error, plain_error = ((x - exact).abs().max().item() for x in (ours, plain))
        accurate &= error <= 2 * plain_error
        print(f"  {name:<4} {error:.1e}   (plain PyTorch in bf16: {plain_error:.1e})")
    return accurate


def median_seconds(work: Callable[[], object], device: str) -> float:
    calls = 10 if device == "cuda" else 1  # enough to keep a GPU's queue full
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def report_speed(seq: int, device: str) -> None:
    tensors = random_tensors(seq, device)
    forward_flops = 2 * BATCH * HEADS * seq * seq * DIM  # two products over half of the scores
    for name, work, flops in (
        ("forward", lambda: fa_attention(*tensors[:3]), forward_flops),
        ("forward and backward", lambda: train_step(fa_attention, tensors), 3.5 * forward_flops),
    ):
        seconds = median_seconds(work, device)
        print(f"  {name:<21} {seconds * 1e3:8.2f} ms  {flops / seconds / 1e12:.3g} TFLOP/s")


def main() -> int:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and (choice := fa.explain(*random_tensors(1, device)[:3])).backend is None:
        print(f"{choice}\nThis GPU has no kernels, so the demo runs on the CPU.")
        device = "cpu"
    checked_seq, timed_seq = (1024, 8192) if device == "cuda" else (256, 1024)
    tensors = random_tensors(checked_seq, device)
    choice = fa.explain(*tensors[:3], causal=True)
    print(f"Device:  {torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}")
    print(f"Backend: {choice.backend} ({choice.plan})")
    print(f"Call:    causal, bf16, batch {BATCH}, {HEADS} heads over {KV_HEADS}, head dim {DIM}")

    print(f"Largest error against float64 at {checked_seq} tokens", flush=True)
    if not is_accurate(tensors):
        print("FAILED: an error is more than twice that of plain PyTorch")
        return 1
    print(f"Time at {timed_seq} tokens")
    report_speed(timed_seq, device)
    print("OK")
    return 0


if __name__ == "__main__":
    sys.exit(main())
