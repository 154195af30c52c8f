"""Reading a boolean or additive `(batch, heads, seq_q, seq_k)` mask."""

from __future__ import annotations

from weakref import WeakSet

import torch
from torch import Tensor, nn

from fa_core.integrations.transformers import checks, intervals
from fa_core.integrations.transformers.intervals import Intervals

# Old code masks with -10000, which bf16 rounds up.
HIDDEN = -9000.0

# The layers whose last mask that could be read needed a bias.
_biased: WeakSet[nn.Module] = WeakSet()


def split(mask: Tensor, layer: nn.Module) -> tuple[Intervals, Tensor | None, Tensor | None]:
    """The keys to visit, the mask as a bias unless those say everything, and `checks.faults`.

    A capture repeats the choice of its warm-up, which loaded only that kernel.
    """
    _check_dtype(mask)
    if not torch.compiler.is_compiling() and not needs_gradient(mask):
        keys, is_exact = as_intervals(mask)
        is_known = checks.can_read(is_exact)
        if is_known:
            (_biased.discard if is_exact else _biased.add)(layer)
        if layer not in _biased:
            return keys, None, None if is_known else ~is_exact
    lo, hi = intervals.hull(_may_have_weight(mask))
    return Intervals(lo.amin(1), hi.amax(1)), mask, None


def as_intervals(mask: Tensor) -> tuple[Intervals, Tensor]:
    """The first head's intervals, and a boolean scalar: whether they equal the whole mask."""
    _check_dtype(mask)
    visible = mask if mask.dtype == torch.bool else mask == 0
    lo, hi = keys = intervals.hull(visible)
    is_exact = intervals.is_gapless(visible, keys)
    if mask.dtype != torch.bool:
        is_exact = is_exact & (visible | (mask <= HIDDEN)).all(-1)
    if mask.shape[1] > 1:
        is_exact = is_exact & (lo == lo[:, :1]) & (hi == hi[:, :1])
    return Intervals(lo[:, 0], hi[:, 0]), is_exact.all()


def needs_gradient(mask: Tensor) -> bool:
    return mask.requires_grad and torch.is_grad_enabled()


def _may_have_weight(mask: Tensor) -> Tensor:
    """A low value hides a key only beside a far higher one. NaN stays in sight."""
    if mask.dtype == torch.bool:
        return mask
    mask = mask.detach()
    peak = mask.amax(-1, keepdim=True)
    return ~(mask <= torch.where(peak <= HIDDEN, peak, peak.clamp(max=0) + HIDDEN))


def _check_dtype(mask: Tensor) -> None:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"a 4-D attention_mask must be boolean or additive, got {mask.dtype}")
