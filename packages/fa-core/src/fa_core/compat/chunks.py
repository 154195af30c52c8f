"""FlashAttention 3's `attention_chunk`, as a `key_range`. Nothing here waits for the device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core.backend import sequences
from fa_core.backend.checks import is_integer
from fa_core.compat.options import plain


def size(attention_chunk: Any) -> int:
    """The number of keys in a chunk, or 0 for no chunks."""
    chunk = 0 if attention_chunk is None else plain("attention_chunk", attention_chunk)
    if not is_integer(chunk):
        raise TypeError(f"attention_chunk must be an integer, got {type(chunk).__name__}")
    if chunk < 0:
        raise ValueError(f"attention_chunk must be positive, or 0 for no chunks, got {chunk}")
    return torch.sym_int(chunk)


def key_range(
    chunk: int,
    q: Tensor,
    cu_seqlens_q: Tensor | None,
    seq_k: Tensor,
    first_keys: Tensor | None = None,
) -> Tensor:
    """Each row sees the chunk that holds its position, which is `i + seq_k - seq_q`.

    `seq_k` and `first_keys`, where the chunks begin, have an entry for each sequence.
    """
    seq_q: int | Tensor = q.shape[1]
    if cu_seqlens_q is not None:
        seq_q = sequences.boundaries(cu_seqlens_q, q.shape[0]).diff()
    position = sequences.spread(seq_k - seq_q, q, cu_seqlens_q, counting=True)
    first = 0 if first_keys is None else sequences.spread(first_keys, q, cu_seqlens_q)
    lo = position - (position - first) % chunk
    return torch.stack([lo.clamp(min=first), lo + chunk], -1)
