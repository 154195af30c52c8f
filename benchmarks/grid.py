"""The shapes of the training benchmark, and the work that each stands for."""

from __future__ import annotations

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

    @property
    def name(self) -> str:
        mask = "causal" if self.causal else "full"
        return f"d{self.dim}-h{self.heads}/{self.kv_heads}-{mask}-{self.seq}"

    def flops(self, pass_name: str) -> float:
        """Two matmuls in the forward and five in the backward, over the unmasked scores."""
        matmuls = {"forward": 2, "backward": 5}[pass_name]
        scores = self.batch * self.heads * self.seq**2 / (2 if self.causal else 1)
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
