"""The shapes of the training benchmark, and the work that each stands for."""

from __future__ import annotations

import random
from typing import NamedTuple

TOKENS_PER_BATCH = 32_768
PASSES = ("forward", "backward")


class Cell(NamedTuple):
    dim: int
    heads: int
    kv_heads: int
    causal: bool
    seq: int
    batch: int
    window: int = 0  # how many keys a causal row sees, if not all
    packed: bool = False  # then one causal row of the batch holds several documents
    values: str = "randn"  # see inputs.py

    @property
    def name(self) -> str:
        mask = "causal" if self.causal else "full"
        mask = "packed" if self.packed else f"window{self.window}" if self.window else mask
        values = "" if self.values == "randn" else f"-{self.values}"
        return f"d{self.dim}-h{self.heads}/{self.kv_heads}-{mask}-{self.seq}{values}"

    def lengths(self) -> list[int]:
        """Of a row's documents: log-uniform from 64 to 8,192, and the last one cut to fit."""
        if not self.packed:
            return [self.seq]
        draw, lengths = random.Random(0), []
        while left := self.seq - sum(lengths):
            lengths.append(min(round(64 * 128 ** draw.random()), left))
        return lengths

    def flops(self, pass_name: str) -> float:
        """Two matmuls in the forward and five in the backward, over the unmasked scores."""
        matmuls = {"forward": 2, "backward": 5}[pass_name]
        area = sum(n**2 - max(n - (self.window or n), 0) ** 2 for n in self.lengths())
        scores = self.batch * self.heads * area / (2 if self.causal else 1)
        return matmuls * 2 * scores * self.dim

    def tflops(self, pass_name: str, milliseconds: float) -> float:
        return self.flops(pass_name) / milliseconds / 1e9


def _cell(dim: int, heads: int, kv_heads: int, causal: bool, seq: int) -> Cell:
    return Cell(dim, heads, kv_heads, causal, seq, TOKENS_PER_BATCH // seq)


GRID = (
    *(
        _cell(dim, 2048 // dim, 2048 // dim, causal, seq)
        for dim in (64, 128, 256)
        for causal in (False, True)
        for seq in (1024, 4096, 16384)
    ),
    _cell(128, 28, 4, True, 4096),
    _cell(256, 16, 4, True, 4096),
    _cell(104, 16, 16, False, 4096),
)

MASKS = (
    Cell(128, 16, 16, True, TOKENS_PER_BATCH, 1, packed=True),
    _cell(128, 16, 16, True, 16384)._replace(window=1024),
)
LONG = (Cell(128, 16, 16, True, 131_072, 1),)
TRAINED = Cell(64, 6, 2, True, 2048, 1, values="trained")
SCORES = (
    *(
        _cell(dim, 2048 // dim, 2048 // dim, True, 4096)._replace(values=f"times:{factor}")
        for dim in (64, 128)
        for factor in (2, 4)
    ),
    TRAINED._replace(heads=36, kv_heads=12, batch=16),
)

GRIDS = {"training": GRID, "masks": MASKS, "long": LONG, "scores": SCORES}
