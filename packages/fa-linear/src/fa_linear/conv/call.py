"""The checked arguments of the conv ops, in the order of their schemas."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class ConvCall(NamedTuple):
    x: Tensor  # (batch, seq, dim)
    weight: Tensor  # (dim, width)
    bias: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    activation: str | None

    @property
    def sequences(self) -> int:
        return self.x.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.sequences, self.weight.shape[0], self.weight.shape[1] - 1

    @property
    def state_dtype(self) -> torch.dtype:
        return self.x.dtype if self.initial_state is None else self.initial_state.dtype


class ConvGradients(NamedTuple):
    """Contiguous, each with the shape and dtype of its input, or None if that is absent."""

    dx: Tensor
    dweight: Tensor
    dbias: Tensor | None
    dinitial_state: Tensor | None


class ConvStepCall(NamedTuple):
    x: Tensor  # (batch, dim)
    state: Tensor  # (pool, dim, at least width - 1)
    weight: Tensor
    bias: Tensor | None
    state_indices: Tensor | None
    activation: str | None


class ConvStepsCall(NamedTuple):
    """Any step that `ConvStepCall` cannot describe. It has `accepted`, `positions` or neither."""

    x: Tensor  # (batch, seq, dim)
    state: Tensor
    weight: Tensor
    bias: Tensor | None
    state_indices: Tensor | None  # (sequences,)
    cu_seqlens: Tensor | None
    accepted: Tensor | None  # (sequences,)
    positions: Tensor | None  # (sequences,): where the next token goes in a circular state
    activation: str | None

    @property
    def sequences(self) -> int:
        return self.x.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def most_drafts(self) -> int:
        """With `accepted`, how many tokens of one step the state has room for."""
        return self.state.shape[2] - self.weight.shape[1] + 2
