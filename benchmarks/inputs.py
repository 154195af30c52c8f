"""The kinds of values that attention is measured on. The shape alone does not set its speed."""

from __future__ import annotations

import math
from pathlib import Path

import torch
from grid import Cell
from torch import Tensor

ACTIVATIONS = Path("build/benchmarks/activations.pt")  # written by record_activations.py


def make_inputs(cell: Cell, device: str = "cuda") -> list[Tensor]:
    """q, k, v and the output's gradient, the same in every process."""
    generator = torch.Generator(device).manual_seed(0)
    q, k, v, dout = inputs = [
        torch.randn(
            (cell.batch, cell.seq, heads, cell.dim),
            generator=generator,
            dtype=torch.bfloat16,
            device=device,
        )
        for heads in (cell.heads, cell.kv_heads, cell.kv_heads, cell.heads)
    ]
    kind, _, amount = cell.values.partition(":")
    if kind == "times":
        return [q * float(amount), k * float(amount), v, dout]
    if kind == "last-key-ahead":
        q[..., 0], k[..., 0] = math.sqrt(cell.dim), 0
        k[:, -1, :, 0] = float(amount)
        v.fill_(1.9)
    elif kind == "trained":
        recorded = torch.load(ACTIVATIONS, map_location=device)
        return [_repeated(x, like) for x, like in zip(recorded, inputs, strict=True)]
    return inputs


def _repeated(recorded: Tensor, like: Tensor) -> Tensor:
    """Whole copies of the recorded sequence and heads."""
    batch, _, heads, _ = like.shape
    return recorded.repeat(batch, 1, heads // recorded.shape[1], 1)
