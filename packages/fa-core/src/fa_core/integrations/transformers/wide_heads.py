"""Masks for head dims above 256, whose kernels take gaps only as a boolean bias."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_core.integrations.transformers import checks, dense

_WIDEST_WITH_EVERY_MASK = 256


def are_wide(q: Tensor, v: Tensor) -> bool:
    return max(q.shape[-1], v.shape[-1]) > _WIDEST_WITH_EVERY_MASK


def runs_on_kernels(mask: Tensor) -> bool:
    return mask.is_cuda


def as_boolean(bias: Tensor) -> tuple[Tensor, Tensor | None]:
    """An additive mask that only hides keys, and `checks.faults` if that cannot be read.

    Any other is left for the backends to refuse by name, or for the reference to honour.
    """
    if bias.dtype == torch.bool or dense.needs_gradient(bias) or not runs_on_kernels(bias):
        return bias, None
    visible = ~(bias <= dense.HIDDEN)  # other values too, or a spoiled row might see no key
    only_hides = (visible == (bias == 0)).all()
    if not checks.can_read(only_hides):
        return visible, ~only_hides
    return visible if only_hides else bias, None
