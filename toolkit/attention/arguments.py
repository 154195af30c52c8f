"""A `Call` as the kernels take it. `symbolic` declares it, and `AttentionInputs` receives it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_core.backend import Call, capacity, dropout, is_modified

from ..primitives.layout import readable
from ..primitives.sequence_table import SequenceTable
from .features import Features


class KernelModifiers(NamedTuple):
    """They follow the other inputs, in a kernel that has any. What is absent is None."""

    bias: Any  # expanded to the scores' shape, with contiguous rows; a bool is a byte
    dbias: Any  # the same in fp32, to be added to
    slopes: Any
    seed: Any
    statistics: Any  # as in `Results`, with a batch axis
    threshold: Any
    dropout_scale: Any  # the factor on the probabilities that dropout keeps
    first_token: Any  # dropout's number for q's first row, if q is part of a batch

    def of_batch(self, entries: slice, rows: int) -> KernelModifiers:
        """For some entries of a dense batch."""
        parts = {
            name: tensor[entries]
            for name in ("bias", "dbias", "slopes", "statistics")
            if (tensor := getattr(self, name)) is not None
        }
        return self._replace(**parts, first_token=entries.start * rows)


def prepared(call: Call, features: Features) -> Call:
    """The same call, if the kernels can read q, k and v where they are."""
    assert call.scale is not None
    # Kernels take the maximum before they scale, so the scale must not be negative.
    q = readable(-call.q if call.scale < 0 else call.q, features.head_dim)
    k, v = readable(call.k, features.head_dim), readable(call.v, features.head_dim_v)
    if q is call.q and k is call.k and v is call.v:
        return call
    return call._replace(q=q, k=k, v=v, scale=abs(call.scale))


def inputs(call: Call) -> tuple[Any, ...]:
    return (
        *(call.q, call.k, call.v, call.cu_seqlens_q, call.cu_seqlens_k, call.key_range, call.sinks),
        *(call.scale, call.softcap, call.window_left, call.window_right),
    )


def modifiers(
    call: Call, statistics: Tensor | None = None, dbias: Tensor | None = None
) -> KernelModifiers | tuple[()]:
    if not is_modified(call):
        return ()
    bias, shape, keys = call.bias, _scores_shape(call), capacity(call)
    if bias is not None:
        if bias.stride(-1) != 1 or bias.shape[-1] != keys:
            bias = bias.new_empty((*bias.shape[:-1], keys)).copy_(bias)
        bias = (bias.view(torch.uint8) if bias.dtype == torch.bool else bias).expand(shape)
    return KernelModifiers(
        bias,
        None if dbias is None else dbias.expand(shape),
        call.alibi_slopes,
        call.dropout_seed,
        None if statistics is None else statistics.contiguous().view(*shape[:-1], 2),
        dropout.threshold(call.dropout_p),
        1 / (1 - call.dropout_p),
        0,
    )


def empty_results(call: Call, features: Features) -> tuple[Tensor, Tensor]:
    """`out`, with its head dim padded, and `lse`."""
    *batch, rows, heads, _ = call.q.shape
    out = call.q.new_empty((*batch, rows, heads, features.head_dim_v))
    return out, call.q.new_empty((*batch, heads, rows), dtype=torch.float32)


def bias_sums(call: Call, ordered: bool) -> Tensor | None:
    """Zeros for the backward to add to. If `ordered`, no two of its additions meet."""
    if call.bias is None or not call.bias_needs_grad:
        return None
    shape = _scores_shape(call) if ordered else (*call.bias.shape[:-1], capacity(call))
    return call.q.new_zeros(shape, dtype=torch.float32)


def sequence_count(call: Call) -> int:
    return call.q.shape[0] if call.cu_seqlens_q is None else call.cu_seqlens_q.shape[0] - 1


def table_sequences(call: Call) -> int:
    """As the kernels count them: a packed call's rows outside `cu_seqlens` are two more."""
    if call.cu_seqlens_q is None:
        return call.q.shape[0]
    return int(SequenceTable.sequences(call.cu_seqlens_q.shape[0]))


def scratch(call: Call, size: int) -> Tensor:
    return call.q.new_empty(size, dtype=torch.uint8)


def _scores_shape(call: Call) -> tuple[int, ...]:
    *batch, rows, heads, _ = call.q.shape
    return (*(batch or [1]), heads, rows, capacity(call))
