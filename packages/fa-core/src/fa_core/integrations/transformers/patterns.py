"""Evaluating a mask function of transformers, as intervals or with its gaps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

import fa_core
from fa_core.integrations.transformers import intervals
from fa_core.integrations.transformers.intervals import Intervals

_ELEMENTS_AT_ONCE = 2**25
# Up to here a boolean bias is small, and unlike a block mask it lets the kernels split the keys.
_FEW_QUERIES = 64


class Pattern(NamedTuple):
    """A mask function, over the queries and keys of one kind of layer."""

    function: Callable[..., Any]
    use_vmap: bool
    batch: int
    seq_q: int
    seq_k: int
    q_offset: int | Tensor
    kv_offset: int
    device: torch.device | str
    real_keys: Tensor | None = None  # (batch, seq_k), if padding is to be hidden too

    def rows(self, first: int, count: int) -> Tensor:
        """Boolean `(batch, count, seq_k)`."""
        visible = masking_utils.sdpa_mask(
            *(self.batch, count, self.seq_k, self.q_offset + first, self.kv_offset),
            mask_function=self.function,
            allow_is_causal_skip=False,
            use_vmap=self.use_vmap,
            device=self.device,
        )[:, 0]
        return visible if self.real_keys is None else visible & self.real_keys[:, None]

    def scan(self) -> tuple[Intervals, Tensor]:
        """Each row's hull and whether it sees all of it, in pieces to bound the memory."""

        def read(first: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
            part = self.rows(first, count)
            keys = intervals.hull(part)
            return keys.lo, keys.hi, intervals.is_gapless(part, keys)

        if torch.compiler.is_compiling():  # the compiler fuses the mask into the reductions
            lo, hi, is_gapless = read(0, self.seq_q)
        else:
            step = max(1, _ELEMENTS_AT_ONCE // max(1, self.batch * self.seq_k))
            parts = [read(i, min(step, self.seq_q - i)) for i in range(0, self.seq_q, step)]
            lo, hi, is_gapless = (torch.cat(column, 1) for column in zip(*parts, strict=True))
        return Intervals(lo, hi), is_gapless

    def with_gaps(self) -> Tensor | fa_core.BlockMask:
        """All of it, as `encoding.Mask.visible`."""
        if self.seq_q <= _FEW_QUERIES:
            return self.rows(0, self.seq_q)
        real_keys = None if self.real_keys is None else self.real_keys.expand(self.batch, -1)

        def rule(entry: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            visible = self.function(entry, head, i + self.q_offset, j + self.kv_offset)
            return visible if real_keys is None else visible & real_keys[entry, j]

        return fa_core.block_mask(
            rule, self.batch, None, self.seq_q, self.seq_k, device=self.device
        )
