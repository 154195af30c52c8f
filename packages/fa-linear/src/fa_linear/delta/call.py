"""One call of the delta rule, as the reference and the kernels receive it."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

NORM_EPSILON = 1e-6  # of `normalize_qk`

# dq, dk, dv, dg, dbeta and, if there is an initial state, its gradient.
DeltaGradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]


class DeltaCall(NamedTuple):
    """Checked arguments. q, k and v may have any strides; the other tensors are contiguous.

    g, beta and the state are fp32, or fp64 if q is. `cu_seqlens` is read as clamped to `[0, seq]`
    and as a running maximum. Rows outside all sequences get output and gradients 0, and an empty
    sequence passes its state and the state's gradient through.
    """

    q: Tensor  # (batch, seq, heads, dk)
    k: Tensor  # (batch, seq, heads, dk)
    v: Tensor  # (batch, seq, v_heads, dv)
    g: Tensor  # (batch, seq, v_heads), or for KDA (batch, seq, v_heads, dk)
    beta: Tensor  # (batch, seq, v_heads)
    cu_seqlens: Tensor | None  # int32 (sequences + 1,); batch is then 1
    initial_state: Tensor | None  # (sequences, v_heads, dk, dv)
    scale: float
    normalize_qk: bool
    return_final_state: bool

    @property
    def is_kda(self) -> bool:
        return self.g.ndim == 4

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        return self.sequences, self.v.shape[2], self.q.shape[3], self.v.shape[3]
