"""Between padded batches and packed sequences."""

from __future__ import annotations

import torch
from torch import Tensor

__all__ = ["index_first_axis", "pad_input", "unpad_input"]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens that either `(batch, seq)` mask selects. This waits for the device.

    Returns:
        The tokens, their indices in the flattened batch, `cu_seqlens`, the longest length, and
        how many tokens `attention_mask` alone selects in each sequence.
    """
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    indices = kept.flatten().nonzero()[:, 0]
    lengths = torch.nn.functional.pad(kept.sum(1), (1, 0))
    return (
        hidden_states.flatten(0, 1).index_select(0, indices),
        indices,
        lengths.cumsum(0, dtype=torch.int32),
        int(lengths.max()),
        used.sum(1, dtype=torch.int32),
    )


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows that `unpad_input`'s indices select of a flattened batch."""
    return input.index_select(0, indices)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`, with zeros as the padding. Tokens indexed outside it are dropped."""
    rows, indices = batch * seqlen, indices.long()
    padded = hidden_states.new_zeros((rows + 1, *hidden_states.shape[1:]))  # one for the dropped
    padded.index_copy_(0, indices.where((indices >= 0) & (indices < rows), rows), hidden_states)
    return padded[:rows].unflatten(0, (batch, seqlen))
