"""Reading a dense mask as one interval of keys for each row.

Everything that `key_range` cannot express is refused here, and nowhere else.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fa_core.integrations.transformers.checks import require

# Old code masks with -10000, which bf16 rounds up.
_HIDDEN = -9000.0

# Inductor pastes these into source code, so they hold no quotes.
GAPS = (
    "fa_core cannot honour this attention_mask: the keys that a query sees must be consecutive. "
    "Pad on the left for generation, or use another attn_implementation"
)
BIAS = (
    "fa_core cannot honour this attention_mask: it has no attention bias, so an additive mask "
    "may hold only 0 and values of -10000 or less, and takes no gradient"
)
HEADS = "fa_core cannot honour this attention_mask: it must be the same for all heads"


class Intervals(NamedTuple):
    """Each row sees the keys `[lo, hi)`. The two broadcast to `(batch, seq_q)`."""

    lo: Tensor
    hi: Tensor

    def intersect(self, other: Intervals) -> Intervals:
        return Intervals(torch.maximum(self.lo, other.lo), torch.minimum(self.hi, other.hi))


def of_visible(visible: Tensor, *, may_wait: bool) -> Intervals:
    """The intervals of a boolean mask whose last axis is the keys."""
    count = visible.shape[-1]
    keys = torch.arange(count, dtype=torch.int32, device=visible.device)
    lo = torch.where(visible, keys, count).amin(-1)
    hi = torch.where(visible, keys + 1, 0).amax(-1)
    require(visible.sum(-1, dtype=torch.int32) >= hi - lo, GAPS, may_wait=may_wait)
    return Intervals(lo, hi)


def of_dense(mask: Tensor) -> Intervals:
    """The intervals of a boolean or additive `(batch, heads, seq_q, seq_k)` mask."""
    lo, hi = of_visible(_visible(mask), may_wait=True)
    if mask.shape[1] > 1:
        require((lo == lo[:, :1]) & (hi == hi[:, :1]), HEADS, may_wait=True)
    return Intervals(lo[:, 0], hi[:, 0])


def _visible(mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return mask
    if not mask.is_floating_point():
        raise TypeError(f"a 4-D attention_mask must be boolean or additive, got {mask.dtype}")
    if mask.requires_grad and torch.is_grad_enabled():
        raise ValueError(BIAS)
    visible = mask == 0
    require(visible | (mask <= _HIDDEN), BIAS, may_wait=True)
    return visible
