"""The mask function: what transformers calls once a forward for each kind of layer.

Its result is an int32 `(batch, 1, seq_q, 3)` tensor, which transformers takes for a finished mask
and hands to the attention function. A row holds `lo`, `hi` and the index of the query's own key.
A static cache hides that index from the attention function, which needs it to separate sequences.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from fa_core.integrations.transformers import intervals
from fa_core.integrations.transformers.intervals import Intervals

_ELEMENTS_AT_ONCE = 2**25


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
    **_: Any,
) -> Tensor:
    """Never None, so that a model which forgot to flag a layer as causal keeps its mask."""
    own_key = torch.arange(q_length, device=device) + (q_offset - kv_offset)
    is_causal = mask_function is masking_utils.causal_mask_function
    if is_causal or mask_function is masking_utils.bidirectional_mask_function:
        hi = own_key + 1 if is_causal else torch.full_like(own_key, kv_length)
        keys = Intervals(torch.zeros_like(hi), hi)
        if attention_mask is not None:
            keys = keys.intersect(_unpadded(attention_mask, kv_length, kv_offset))
    else:

        def visible(first_row: int, rows: int) -> Tensor:
            mask = masking_utils.sdpa_mask(
                *(batch_size, rows, kv_length, q_offset + first_row, kv_offset),
                mask_function=mask_function,
                attention_mask=attention_mask,
                allow_is_causal_skip=False,
                use_vmap=use_vmap,
                device=device,
            )
            return mask[:, 0]

        # `use_vmap` marks a pattern that is not among transformers' own.
        keys = _scan(visible, q_length, batch_size * kv_length, may_wait=use_vmap)
    columns = [x.expand(batch_size, q_length) for x in (*keys, own_key)]
    return torch.stack(columns, -1).int()[:, None]


def is_ours(mask: Tensor) -> bool:
    return mask.dtype == torch.int32 and mask.shape[1] == 1 and mask.shape[3] == 3


def unpack(mask: Tensor) -> tuple[Intervals, Tensor]:
    """The intervals, and each query's own key."""
    lo, hi, own_key = mask[:, 0].unbind(-1)
    return Intervals(lo, hi), own_key


def _unpadded(attention_mask: Tensor, kv_length: int, kv_offset: int) -> Intervals:
    # The mask ends before the unused part of a static cache.
    padded = pad(attention_mask, (0, max(0, kv_offset + kv_length - attention_mask.shape[1])))
    visible = padded[:, None, kv_offset : kv_offset + kv_length].bool()
    return intervals.of_visible(visible, may_wait=False)


def _scan(
    visible: Callable[[int, int], Tensor], rows: int, row_size: int, *, may_wait: bool
) -> Intervals:
    """Evaluate a mask a few rows at a time, so that its memory is bounded."""
    if torch.compiler.is_compiling():  # the compiler fuses the mask into the reductions
        return intervals.of_visible(visible(0, rows), may_wait=False)
    step = max(1, _ELEMENTS_AT_ONCE // max(1, row_size))
    parts = [
        intervals.of_visible(visible(first, min(step, rows - first)), may_wait=may_wait)
        for first in range(0, rows, step)
    ]
    return Intervals(*(torch.cat(side, 1) for side in zip(*parts, strict=True)))
