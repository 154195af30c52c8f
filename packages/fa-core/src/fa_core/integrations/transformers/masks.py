"""The mask function: what transformers calls once a forward for each kind of layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from fa_core.integrations.transformers import checks, encoding, intervals
from fa_core.integrations.transformers.intervals import Intervals

_ELEMENTS_AT_ONCE = 2**25

# Inductor pastes this into source code, so it holds no quotes.
_GAPS = (
    "fa_core cannot honour this mask: the keys that a query sees must be consecutive, except for "
    "padding in a cache that is continued from eager code. Pad on the left, or pass a 4-D "
    "attention_mask"
)


def create(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Tensor:
    """Never None, so that a model which forgot to flag a layer as causal keeps its mask."""
    own_key = torch.arange(q_length, device=device) + (q_offset - kv_offset)
    is_real, real_keys = _padding(attention_mask, own_key, kv_length, kv_offset)
    has_gaps = _continues_after_gaps(attention_mask, q_length, q_offset)
    is_causal = mask_function is masking_utils.causal_mask_function
    if is_causal or mask_function is masking_utils.bidirectional_mask_function:
        hi = own_key + 1 if is_causal else torch.full_like(own_key, kv_length)
        keys = Intervals(torch.zeros_like(hi), hi)
        if real_keys is not None and not has_gaps:
            keys = keys.intersect(_gapless(real_keys[:, None], may_wait=False))
    else:
        is_causal = not use_vmap and _narrows_causal(mask_function, kwargs)

        def visible(first_row: int, rows: int) -> Tensor:
            mask = masking_utils.sdpa_mask(
                *(batch_size, rows, kv_length, q_offset + first_row, kv_offset),
                mask_function=mask_function,
                attention_mask=None if has_gaps else attention_mask,
                allow_is_causal_skip=False,
                use_vmap=use_vmap,
                device=device,
            )
            return mask[:, 0]

        # `use_vmap` marks a pattern that is not among transformers' own.
        keys = _scan(visible, q_length, batch_size * kv_length, may_wait=use_vmap)
    causal = is_causal and _ends_on_the_diagonal(q_length, kv_length, q_offset, kv_offset)
    mask = encoding.Mask(keys, own_key, is_real, causal, real_keys if has_gaps else None)
    return encoding.encode(mask, batch_size, q_length)


def _padding(
    attention_mask: Tensor | None, own_key: Tensor, kv_length: int, kv_offset: int
) -> tuple[Tensor, Tensor | None]:
    """Which queries and which keys are not padding."""
    if attention_mask is None:
        return torch.ones_like(own_key), None
    # The mask ends before the unused part of a static cache.
    padded = pad(attention_mask, (0, max(0, kv_offset + kv_length - attention_mask.shape[1])))
    real_keys = padded[:, kv_offset : kv_offset + kv_length].bool()
    if own_key.shape[0] == 1:  # one query marks no packing, so a decoding step skips the look-up
        return torch.ones_like(own_key), real_keys
    # Cross-attention may have more queries than keys.
    return real_keys[:, own_key.clamp(max=kv_length - 1)], real_keys


def _continues_after_gaps(
    attention_mask: Tensor | None, q_length: int, q_offset: int | Tensor
) -> bool:
    """Waits for the device, but only beside a filled cache, where `generate` waits each step."""
    if attention_mask is None or not checks.can_read(attention_mask, may_wait=True):
        return False
    if attention_mask.shape[1] <= q_length or (isinstance(q_offset, int) and q_offset == 0):
        return False
    # All of it, so that the answer, and with it a compiled step, outlasts a sliding window.
    real = attention_mask.bool()
    runs = (real[:, 1:] > real[:, :-1]).sum(1) + real[:, 0]
    return int(runs.max()) > 1


def _narrows_causal(mask_function: Callable[..., Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it is causal with a window, chunks or packing. Dynamo cannot look into closures.

    Two-way blocks are joined last, by `or_masks`, and only bidirectional masks get this keyword.
    """
    is_intersection = getattr(mask_function, "__name__", "") == "and_mask"
    return is_intersection and "allow_is_bidirectional_skip" not in kwargs


def _ends_on_the_diagonal(
    q_length: int, kv_length: int, q_offset: int | Tensor, kv_offset: int
) -> bool:
    """One query has no tiles to order, and its compiled step must not depend on the offsets."""
    if isinstance(q_offset, Tensor) or q_length == 1:
        return False
    return bool(q_offset + q_length == kv_offset + kv_length)


def _gapless(visible: Tensor, *, may_wait: bool) -> Intervals:
    keys = intervals.hull(visible)
    checks.require(intervals.is_gapless(visible, keys), _GAPS, may_wait=may_wait)
    return keys


def _scan(
    visible: Callable[[int, int], Tensor], rows: int, row_size: int, *, may_wait: bool
) -> Intervals:
    """Evaluate a mask a few rows at a time, so that its memory is bounded."""
    if torch.compiler.is_compiling():  # the compiler fuses the mask into the reductions
        return _gapless(visible(0, rows), may_wait=False)
    step = max(1, _ELEMENTS_AT_ONCE // max(1, row_size))
    parts = [
        _gapless(visible(first, min(step, rows - first)), may_wait=may_wait)
        for first in range(0, rows, step)
    ]
    return Intervals(*(torch.cat(side, 1) for side in zip(*parts, strict=True)))
