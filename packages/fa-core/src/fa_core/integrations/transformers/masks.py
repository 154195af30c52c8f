"""The mask function: what transformers calls once a forward for each kind of layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from fa_core import BlockMask
from fa_core.integrations.transformers import (
    calls,
    checks,
    encoding,
    families,
    intervals,
    keywords,
    packing,
)
from fa_core.integrations.transformers.intervals import OPEN_SIDE, Intervals
from fa_core.integrations.transformers.patterns import Pattern

# They let SDPA do without a mask. `mask_function` holds the window too.
_HINTS = ("allow_is_causal_skip", "allow_is_bidirectional_skip", "local_size")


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
    dtype: torch.dtype = torch.float32,
    config: Any = None,
    **kwargs: Any,
) -> Tensor | None:
    """Not None where SDPA's would be, so that a layer which is not flagged as causal still is."""
    keywords.refuse_unknown(kwargs, _HINTS, "the mask function")
    own_key = torch.arange(q_length, device=device) + (q_offset - kv_offset)
    is_two_way = "allow_is_bidirectional_skip" in kwargs  # only those masks get this keyword
    call = _call_of(config, batch_size, q_length, kv_length, is_two_way)
    sequence = None if call is None else _own_sequence(call, own_key)
    is_real, real_keys = _padding(attention_mask, own_key, kv_length, kv_offset)
    extent = (batch_size, q_length, kv_length, q_offset, kv_offset)
    pattern = Pattern(mask_function, use_vmap, *extent, device)
    padded = pattern._replace(real_keys=real_keys)
    if families.computes_with_mask(config):
        if sequence is None and _eager_has_no_mask(attention_mask, kv_length, kwargs):
            return None
        return _additive(_boolean(padded, sequence), dtype)
    if families.indexes_by_mask(config):
        return _boolean(padded, sequence)

    is_causal, visible = mask_function is masking_utils.causal_mask_function, None
    # Open, since stock makes no mask for this and a model may then misstate `kv_length`.
    hi = own_key + 1 if is_causal else torch.full_like(own_key, OPEN_SIDE)
    keys = Intervals(torch.zeros_like(hi), hi)
    # `use_vmap` marks a pattern that is not among transformers' own. Their intersections are
    # windows, chunks and packings, which leave no gaps. See `telling_bands_apart`.
    is_band = not use_vmap and getattr(mask_function, "__name__", "") == "and_mask"
    if is_band:
        is_causal, keys = not is_two_way, pattern.scan()[0]
    if not (is_band or is_causal or mask_function is masking_utils.bidirectional_mask_function):
        keys, visible = _of_any_pattern(padded, keys)
    elif real_keys is not None and attention_mask is not None and _may_have_gaps(attention_mask):
        visible = real_keys[:, None]
    causal = is_causal and _ends_on_the_diagonal(q_length, kv_length, q_offset, kv_offset)
    if sequence is not None:
        chunk = getattr(config, "attention_chunk_size", None)
        if is_causal and chunk is not None and kwargs.get("local_size") == chunk:
            keys = _chunked_by_sequence(keys, sequence.lo, own_key, chunk)
        keys = keys.intersect(sequence)
    if real_keys is not None:
        keys = keys.intersect(intervals.hull(real_keys[:, None]))
    mask = encoding.Mask(keys, own_key, is_real, causal, call is not None, visible)
    encoded = encoding.encode(mask, batch_size, q_length)
    # Graphs get plain tensors: those that they make, and those that `generate` makes for a step.
    if torch.compiler.is_compiling() or (q_length == 1 and calls.current() is None):
        return encoded
    return encoding.seal(encoded)


def _call_of(
    config: Any, batch: int, q_length: int, kv_length: int, is_two_way: bool
) -> calls.ModelCall | None:
    """The call under way, if this mask is for the self-attention of its tokens."""
    call = calls.current()
    if call is None or not call.is_about(config, batch, q_length):
        return None
    may_cross = kv_length != q_length or call.inputs.get("encoder_hidden_states") is not None
    return None if is_two_way and may_cross else call


def _own_sequence(call: calls.ModelCall, own_key: Tensor) -> Intervals | None:
    starts = call.starts()
    if starts is None:
        return None
    call.is_kept_apart = True
    return packing.own_sequence(starts.to(own_key.device), own_key)


def _chunked_by_sequence(keys: Intervals, first: Tensor, own_key: Tensor, chunk: int) -> Intervals:
    """transformers counts chunks from the start of the row, which suits only its first sequence."""
    return Intervals(torch.where(first > 0, own_key - (own_key - first) % chunk, keys.lo), keys.hi)


def _eager_has_no_mask(padding: Tensor | None, kv_length: int, hints: Mapping[str, Any]) -> bool:
    window = hints.get("local_size")
    if not hints.get("allow_is_bidirectional_skip") or (window is not None and kv_length >= window):
        return False
    return padding is None or (checks.can_read(padding) and bool(padding.all()))


def _boolean(pattern: Pattern, sequence: Intervals | None) -> Tensor:
    visible = pattern.rows(0, pattern.seq_q)
    if sequence is not None:
        keys = torch.arange(visible.shape[-1], device=visible.device)
        visible = visible & (keys >= sequence.lo[..., None]) & (keys < sequence.hi[..., None])
    return visible[:, None]


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    zeros = torch.zeros(visible.shape, dtype=dtype, device=visible.device)
    return zeros.masked_fill(~visible, torch.finfo(dtype).min)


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


def _may_have_gaps(padding: Tensor) -> bool:
    if not checks.can_read(padding):
        return True
    # All of it, so that the answer, and with it a compiled step, outlasts a sliding window.
    real = padding.bool()
    return not intervals.is_gapless(real, intervals.hull(real)).all()


def _of_any_pattern(
    pattern: Pattern, all_keys: Intervals
) -> tuple[Intervals, Tensor | BlockMask | None]:
    """Intervals alone, if it can be read that they say everything."""
    # A compiled step must not depend on whether the one row has a gap yet.
    if pattern.seq_q == 1 or not checks.can_read(all_keys.lo):
        return all_keys, pattern.with_gaps()
    keys, is_gapless = pattern.scan()
    return keys, None if is_gapless.all() else pattern.with_gaps()


def telling_bands_apart(and_masks: Callable[..., Any]) -> Callable[..., Any]:
    """An `and_masks` whose result has another name if a part came from `or_masks`.

    Later releases intersect two-way blocks with a packing, and Dynamo cannot look into closures.
    """

    def intersect(*parts: Callable[..., Any]) -> Callable[..., Any]:
        intersection = and_masks(*parts)

        def with_union(batch: Any, head: Any, query: Any, key: Any) -> Any:
            return intersection(batch, head, query, key)

        names = [getattr(part, "__name__", "") for part in parts]
        return with_union if "or_mask" in names or "with_union" in names else intersection

    return intersect


def _ends_on_the_diagonal(
    q_length: int, kv_length: int, q_offset: int | Tensor, kv_offset: int
) -> bool:
    """One query has no tiles to order, and its compiled step must not depend on the offsets."""
    if isinstance(q_offset, Tensor) or q_length == 1:
        return False
    return bool(q_offset + q_length == kv_offset + kv_length)
