"""Gemma 4's last layers, which reuse earlier keys and values.

transformers 5.27 runs them only on the tokens whose logits are kept, and slices the masks for it.
"""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor

from fa_core.integrations.transformers import calls, encoding, packing
from fa_core.integrations.transformers.intervals import Intervals
from fa_core.integrations.transformers.wrapping import NAME, Method

METHOD = "_maybe_slice_kv_shared_inputs"


def slicing_our_masks(stock: Method) -> Method:
    """The method returns its arguments up to the masks, sliced or as they were."""
    place = list(inspect.signature(stock).parameters).index("causal_mask_mapping") - 1

    def keep_last_tokens(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation != NAME:
            return stock(self, *args, **kwargs)
        batch, seq = args[0].shape[:2]
        masks = args[place]
        ours = {kind: x for kind, x in masks.items() if x is not None and encoding.is_ours(x)}
        if any(mask.shape[2] != seq for mask in ours.values()):  # gaps follow the queries' rows
            return args[: place + 1]
        others = {kind: x for kind, x in masks.items() if kind not in ours}
        *inputs, others = stock(self, *args[:place], others, *args[place + 1 :], **kwargs)
        if (kept := inputs[0].shape[1]) != seq:
            ours = {kind: _last_rows(mask, batch, kept) for kind, mask in ours.items()}
        return *inputs, {**others, **ours}

    return keep_last_tokens


def _last_rows(encoded: Tensor, batch: int, count: int) -> Tensor:
    keys, own_key, is_real, causal, is_final, _ = encoding.decode(encoded, encoded.shape[2], 0)
    # The layers' marks of packing stay whole, and would no longer fit their queries.
    call = None if is_final else calls.current()
    if call is not None and (starts := call.starts()) is not None:
        keys = keys.intersect(packing.own_sequence(starts.to(own_key.device), own_key))
    lo, hi, own_key, is_real = (x[:, -count:] for x in (*keys, own_key, is_real))
    mask = encoding.Mask(Intervals(lo, hi), own_key, is_real, causal, True, None)
    return encoding.encode(mask, batch, count)
