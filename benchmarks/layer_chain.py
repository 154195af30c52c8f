"""The host's time for a small eager training step through a chain of layers, in turns with SDPA."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from harness.timing import TurnTimer
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import fa_core as fa

LAYERS = 16
SHAPE = (1, 128, 8, 64)  # (batch, seq, heads, dim)


def step(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> None:
    x = q
    for _ in range(LAYERS):
        x = attend(x, k, v)
    torch.autograd.grad(x, (q, k, v), dout)


def timers(device: str) -> dict[str, TurnTimer]:
    """Each gets its own layout, so that neither pays for transposing."""
    ours = [torch.randn(SHAPE, dtype=torch.bfloat16, device=device) for _ in range(4)]
    theirs = [x.transpose(1, 2) for x in ours]
    calls = {
        "fa": (partial(fa.attention, causal=True), ours),
        "sdpa": (partial(scaled_dot_product_attention, is_causal=True), theirs),
    }
    steps = {
        name: partial(step, attend, *(x.detach().requires_grad_() for x in qkv), dout)
        for name, (attend, (*qkv, dout)) in calls.items()
    }
    for run in steps.values():  # compiles
        run()
    return {name: TurnTimer(run, device) for name, run in steps.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rounds", type=int, default=50)
    options = parser.parse_args()
    both = timers(options.device)
    turns = [{x: timer.eager_turn() for x, timer in both.items()} for _ in range(options.rounds)]
    for clock in ("host", "eager"):
        times = {
            x: 1e3 * statistics.median(turn[x][clock] for turn in turns) / LAYERS for x in both
        }
        ratio = statistics.median(turn["fa"][clock] / turn["sdpa"][clock] for turn in turns)
        figures = ", ".join(f"{name} {time:.0f} µs" for name, time in times.items())
        print(f"{clock} time a layer: {figures}; {ratio:.2f} times SDPA's")
