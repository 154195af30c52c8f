"""Rotary embedding in plain PyTorch, for `flash_attn_with_kvcache`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fa_core.backend import lse_dtype, sequences


class Rotary(NamedTuple):
    cos: Tensor  # (positions, rotary_dim / 2)
    sin: Tensor
    interleaved: bool  # pairs are neighbours, or else lie half of rotary_dim apart
    first_positions: Tensor | None  # of each sequence's new rows, if not its length

    def apply(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotate the leading columns of `x`. `positions` has the shape of its rows."""
        half, dtype = self.cos.shape[1], lse_dtype(x.dtype)
        if 2 * half > x.shape[-1]:
            raise ValueError(
                f"rotary_cos must have at most half the head dim, {x.shape[-1]}, as columns, "
                f"got {half}"
            )
        positions = self._within_tables(positions)
        cos, sin = (table[positions].unsqueeze(-2).to(dtype) for table in (self.cos, self.sin))
        axis, pairs = (-1, (half, 2)) if self.interleaved else (-2, (2, half))
        real, imaginary = x[..., : 2 * half].unflatten(-1, pairs).unbind(axis)
        turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
        return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)

    def _within_tables(self, positions: Tensor) -> Tensor:
        within = positions.clamp(0, self.cos.shape[0] - 1)
        if not torch.compiler.is_compiling() and sequences.checks_requested(positions):
            if outside := positions[positions != within].tolist():
                raise ValueError(
                    "rotary_cos and rotary_sin must have a row for each position, "
                    f"but have {self.cos.shape[0]} rows and one position is {outside[0]}"
                )
        return within


def from_arguments(
    cos: Tensor | None, sin: Tensor | None, interleaved: bool, first_positions: Tensor | None = None
) -> Rotary | None:
    if cos is None and sin is None:
        return None
    if cos is None or sin is None or cos.ndim != 2 or sin.shape != cos.shape or not len(cos):
        shapes = [None if x is None else tuple(x.shape) for x in (cos, sin)]
        raise ValueError(
            "rotary_cos and rotary_sin must both have shape (positions, rotary_dim / 2), "
            f"got {shapes[0]} and {shapes[1]}"
        )
    return Rotary(cos, sin, interleaved, first_positions)
