"""The attention function: what transformers calls in each layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils import logging

import fa_core
from fa_core.integrations.transformers import (
    calls,
    checks,
    chosen_keys,
    dense,
    encoding,
    families,
    hybrids,
    indexers,
    intervals,
    keywords,
    packing,
    wide_heads,
)
from fa_core.integrations.transformers.intervals import Intervals

# MiniMax-M3's blocks of keys. In transformers 5.27 the padding does not come with them.
_UNSUPPORTED = ("block_indices",)
_KNOWN = (*keywords.MARKS_OF_PACKING, hybrids.STARTS, hybrids.FAULTS, indexers.FIRST_TOKENS)

_logger = logging.get_logger(__name__)


class _Masking(NamedTuple):
    key_range: Tensor | None
    bias: Tensor | None
    blocks: fa_core.BlockMask | None
    causal: bool  # implied by `key_range`, but the kernels order their tiles by it
    faults: Tensor | None  # as from `checks.faults`, for a dense mask


def forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    deterministic: bool | None = None,
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From `(batch, heads, seq, dim)` to `(batch, seq, heads, dim)`, and no attention weights.

    `s_aux` has a sink for each head, and `sinks` one for each query: `(batch, heads, seq, 1)`.
    `indices` is `(batch, seq, count)`: of the keys that the mask leaves, a query sees only these.
    """
    _refuse_unsupported(module, kwargs)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    # With a mask the flags must not count: it may let an image look ahead, or cover a static cache.
    # Models that get eager attention's masks also mean by None what it does: all keys.
    config = getattr(module, "config", None)
    by_flags = attention_mask is None and not families.computes_with_mask(config)
    reach = None if sliding_window is None else sliding_window - 1
    if indices is not None:
        chosen_keys.check(indices, q, type(module).__name__)
    # Indices that come without a mask are already within their sequences.
    may_be_packed = _may_be_packed(module, q, k, causal) and (indices is None or not by_flags)
    masking = _masking(module, q, k, attention_mask, indices, may_be_packed, kwargs)
    if wide_heads.are_wide(q, v):
        masking = _for_wide_heads(masking)
    result = fa_core.attention(
        *(checks.spoiled(q, masking.faults), k, v),
        causal=causal if by_flags else masking.causal,
        window=(reach, reach) if by_flags else None,
        key_range=masking.key_range,
        mask=masking.blocks,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        bias=_joined(position_bias, masking.bias),
        dropout_p=dropout if module.training and dropout > 0 else 0,
        deterministic=bool(deterministic),
        return_lse=sinks is not None,
    )
    if isinstance(result, Tensor):
        return result, None
    assert sinks is not None
    out, lse = result
    left_for_keys = torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)
    return (out * left_for_keys).to(out.dtype), None


def _refuse_unsupported(module: nn.Module, kwargs: Mapping[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f"fa_core does not support the {name} that {type(module).__name__} passes: "
                "use another attn_implementation"
            )
    keywords.refuse_unknown(kwargs, _KNOWN, type(module).__name__)
    if kwargs.get("output_attentions") and not torch.compiler.is_compiling():
        _logger.warning_once('fa_core returns no attention weights: use "eager" to get them')


def _may_be_packed(module: nn.Module, q: Tensor, k: Tensor, causal: bool) -> bool:
    """Cross-attention and towers get the text's arguments too, which are not about their keys."""
    if getattr(module, "is_cross_attention", False) or "Cross" in type(module).__name__:
        return False
    if families.is_tower(getattr(module, "config", None)):
        return False
    return causal or q.shape[1] == k.shape[1]


def _masking(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    mask: Tensor | None,
    indices: Tensor | None,
    may_be_packed: bool,
    kwargs: Mapping[str, Any],
) -> _Masking:
    batch, seq_q, seq_k = q.shape[0], q.shape[1], k.shape[1]
    keys, bias, blocks, own_key, is_real, faults = None, None, None, None, None, None
    causal = False
    position_ids = kwargs.get("position_ids")
    if mask is not None:
        mask = encoding.unseal(mask)
        _check_shape(mask, q, k)
        if encoding.is_ours(mask):
            keys, own_key, is_real, causal, is_final, visible = encoding.decode(mask, seq_q, seq_k)
            may_be_packed = may_be_packed and not is_final
            bias, blocks = (
                (visible[:, None], None) if isinstance(visible, Tensor) else (None, visible)
            )
        else:
            # Whoever writes a dense mask may well restart positions for a shared prefix.
            position_ids = None
            if indices is not None and mask.dtype == torch.bool:
                bias = mask  # of which only the chosen entries are read
            else:
                keys, bias, faults = dense.split(mask, module)

    if indices is not None:
        visible_keys = bias if bias is not None and bias.dtype == torch.bool else None
        span, chosen = chosen_keys.select(indices, seq_k, visible_keys)
        keys, bias = _narrowed(keys, span), _joined(None if bias is visible_keys else bias, chosen)

    marks = (position_ids, kwargs, is_real)
    starts = packing.find_starts(batch, seq_q, *marks) if may_be_packed else None
    if starts is not None:
        # Dynamo forbids side effects in a checkpointed layer.
        if not torch.compiler.is_compiling() and (call := calls.current()) is not None:
            call.is_kept_apart = True
        if own_key is None:
            own_key = torch.arange(seq_k - seq_q, seq_k, dtype=torch.int32, device=q.device)
        keys = _narrowed(keys, packing.own_sequence(starts.to(q.device), own_key))
    key_range = None if keys is None else torch.stack([x.expand(batch, seq_q) for x in keys], -1)
    return _Masking(key_range, bias, blocks, causal, faults)


def _for_wide_heads(masking: _Masking) -> _Masking:
    if masking.blocks is not None:
        assert masking.key_range is not None
        visible = masking.blocks.to_dense()
        # These kernels skip no tile of a bias, and compiled code has not looked for intervals.
        keys = Intervals(*masking.key_range.unbind(-1)).intersect(intervals.hull(visible[:, 0]))
        bias = visible if masking.bias is None else masking.bias & visible
        return masking._replace(key_range=torch.stack([*keys], -1), bias=bias, blocks=None)
    if masking.bias is None:
        return masking
    bias, faults = wide_heads.as_boolean(masking.bias)
    return masking._replace(bias=bias, faults=masking.faults if faults is None else faults)


def _joined(position_bias: Tensor | None, mask: Tensor | None) -> Tensor | None:
    if position_bias is None or mask is None:
        return mask if position_bias is None else position_bias
    if mask.dtype == torch.bool:
        return torch.where(mask, position_bias, -torch.inf)
    return position_bias + mask


def _narrowed(keys: Intervals | None, sequence: Intervals) -> Intervals:
    return sequence if keys is None else keys.intersect(sequence)


def _check_shape(mask: Any, q: Tensor, k: Tensor) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor or None, got {type(mask).__name__}")
    leading = (q.shape[0], q.shape[2], q.shape[1])
    if encoding.is_ours(mask):
        axes, fits = 1, encoding.fits(mask, q.shape[1], k.shape[1])
    else:
        axes, fits = 3, mask.ndim == 4 and mask.shape[3] == k.shape[1]
    if not fits or any(mask.shape[i] != 1 and mask.shape[i] != leading[i] for i in range(axes)):
        raise ValueError(
            "attention_mask must reach the attention function as (batch, heads, seq_q, seq_k) = "
            f"{(*leading, k.shape[1])}, or with 1 on the first three axes, got {tuple(mask.shape)}"
        )
