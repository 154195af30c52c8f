"""The checked arguments of the step's ops, in the order of their schemas."""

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


class DeltaStepsCall(NamedTuple):
    """Any step that `DeltaStepCall` cannot describe."""

    q: Tensor  # (batch, seq, heads, dk)
    k: Tensor
    v: Tensor  # (batch, seq, v_heads, dv)
    g: Tensor  # (batch, seq, v_heads), or with a last axis of dk
    beta: Tensor
    state: Tensor
    state_indices: Tensor | None  # (sequences,)
    cu_seqlens: Tensor | None
    save_indices: Tensor | None  # (batch, seq)
    scale: float | None
    normalize_qk: bool

    @property
    def output_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
