"""One interval of keys for each row, which is what `key_range` can express."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

OPEN_SIDE = 1 << 30  # beyond any key, with room for an offset in int32


class Intervals(NamedTuple):
    """Each row sees the keys `[lo, hi)`. The two broadcast to `(batch, seq_q)`."""

    lo: Tensor
    hi: Tensor

    def intersect(self, other: Intervals) -> Intervals:
        return Intervals(torch.maximum(self.lo, other.lo), torch.minimum(self.hi, other.hi))


def hull(visible: Tensor) -> Intervals:
    """From each row's first visible key to its last. The last axis of `visible` is the keys."""
    keys = torch.arange(visible.shape[-1], dtype=torch.int32, device=visible.device)
    # Not the number of keys: Inductor makes a symbolic size int64, and Triton refuses the loop.
    lo = torch.where(visible, keys, OPEN_SIDE).amin(-1)
    return Intervals(lo, torch.where(visible, keys + 1, 0).amax(-1))


def is_gapless(visible: Tensor, hull: Intervals) -> Tensor:
    """For each row, whether it sees all of its hull."""
    return visible.sum(-1, dtype=torch.int32) >= hull.hi - hull.lo
