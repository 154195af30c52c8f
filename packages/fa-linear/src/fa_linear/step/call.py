"""The checked arguments of the step's op, in the order of its schema."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class DeltaStepCall(NamedTuple):
    q: Tensor  # (batch, heads, dk)
    k: Tensor
    v: Tensor  # (batch, v_heads, dv)
    g: Tensor  # (batch, v_heads)
    beta: Tensor
    state: Tensor  # (pool, v_heads, dk, dv)
    state_indices: Tensor | None
    scale: float | None  # the default is left to the kernel, where dk is never symbolic
    normalize_qk: bool

    @property
    def output_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale
