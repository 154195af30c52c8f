"""The functions around an indexer in transformers 5.27, where it reads no mask of ours.

It gets running counts of the real tokens, and its indices then say all that a query sees.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core.integrations.transformers import calls, packing
from fa_core.integrations.transformers.wrapping import NAME, Method

# The model sends its layers this keyword: for each token, the first of its packed sequence.
FIRST_TOKENS = "fa_core_first_tokens"


def for_layers(call: calls.ModelCall) -> dict[str, Any]:
    """transformers' own reading of `cu_seq_lens_q` is replaced: it misses padding and batches."""
    if FIRST_TOKENS in call.inputs:  # an outer shell of the model has seen to it
        call.is_kept_apart = True
        return {}
    starts = call.starts()
    if starts is None:
        return {}
    call.is_kept_apart = True
    firsts = packing.own_sequence(starts, starts.new_zeros(1, dtype=torch.int64)).lo
    return {FIRST_TOKENS: firsts, "cu_seq_lens_q": None, "cu_seq_lens_k": None}


def within_own_sequence(stock: Method) -> Method:
    """To cut the attention is not enough: keys of other sequences would use up the top k."""

    def select(scores: Tensor, attention_mask: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (firsts := kwargs.get(FIRST_TOKENS)) is not None:
            batch, seq_q, seq_k = scores.shape
            firsts = firsts.to(scores.device).expand(batch, seq_q)
            # The scores' columns are the real tokens only. A row's first sequence has the cache.
            real_before = attention_mask[:, -seq_q - 1 :].expand(batch, -1).gather(1, firsts)
            first_columns = torch.where(firsts == 0, 0, real_before)
            is_foreign = torch.arange(seq_k, device=scores.device) < first_columns[..., None]
            scores = scores.masked_fill(is_foreign, -torch.inf)
        return stock(scores, attention_mask, *args, **kwargs)

    return select


def without_a_mask(stock: Method) -> Method:
    """It would only repeat the indices. FlashAttention gets none either."""

    def build(config: Any, *args: Any, **kwargs: Any) -> Any:
        return None if config._attn_implementation == NAME else stock(config, *args, **kwargs)

    return build
