"""Bias, ALiBi and dropout as a kernel takes them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_core.backend import Modifiers
from fa_core.modifiers import dropout


class KernelModifiers(NamedTuple):
    """They follow the other inputs, in a kernel that has any. What is absent is None."""

    bias: Any  # expanded to the scores' shape, with contiguous rows; a bool is a byte
    dbias: Any  # the same in fp32, to be added to
    slopes: Any
    seed: Any
    statistics: Any
    threshold: Any
    boost: Any  # the factor on the weights that dropout keeps
    first_token: Any  # dropout's number for q's first row, if q is part of a batch

    def of_batch(self, entries: slice, rows: int) -> KernelModifiers:
        """For some entries of a dense batch."""
        parts = {
            name: tensor[entries]
            for name in ("bias", "dbias", "slopes", "statistics")
            if (tensor := getattr(self, name)) is not None
        }
        return self._replace(**parts, first_token=entries.start * rows)


def arguments(
    modifiers: Modifiers | None, q: Tensor, keys: int, dbias: Tensor | None = None
) -> KernelModifiers | tuple[()]:
    if modifiers is None:
        return ()
    bias, shape, probability = modifiers.bias, _scores_shape(q, keys), modifiers.dropout_p
    if bias is not None:
        if bias.stride(-1) != 1 or bias.shape[-1] != keys:
            bias = bias.new_empty((*bias.shape[:-1], keys)).copy_(bias)
        bias = (bias.view(torch.uint8) if bias.dtype == torch.bool else bias).expand(shape)
    return KernelModifiers(
        bias,
        None if dbias is None else dbias.expand(shape),
        modifiers.alibi_slopes,
        modifiers.dropout_seed,
        modifiers.statistics,
        dropout.threshold(probability),
        1 / (1 - probability),
        0,
    )


def bias_sums(modifiers: Modifiers | None, q: Tensor, keys: int, ordered: bool) -> Tensor | None:
    """Zeros for the backward to add to. If `ordered`, no two of its additions meet."""
    if modifiers is None or modifiers.bias is None or not modifiers.bias_needs_grad:
        return None
    shape = _scores_shape(q, keys) if ordered else (*modifiers.bias.shape[:-1], keys)
    return q.new_zeros(shape, dtype=torch.float32)


def bias_gradient(modifiers: Modifiers | None, sums: Tensor | None) -> Tensor | None:
    if modifiers is None or modifiers.bias is None or sums is None:
        return None
    return sums.sum_to_size(modifiers.bias.shape)


def _scores_shape(q: Tensor, keys: int) -> tuple[int, ...]:
    *batch, rows, heads, _ = q.shape
    return (*(batch or [1]), heads, rows, keys)
