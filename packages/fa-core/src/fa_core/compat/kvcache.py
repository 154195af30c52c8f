"""`flash_attn_with_kvcache` of FlashAttention 2 and 3. Nothing here waits for the device."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fa_core.api import checks
from fa_core.api.attention import attention_with_kvcache
from fa_core.backend import OPEN_SIDE, sequences
from fa_core.backend.sequences import as_int32
from fa_core.compat.options import Options
from fa_core.compat.rotary import Rotary


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    seqlens: int | Tensor | None  # None if it is full
    page_table: Tensor | None = None
    batch_idx: Tensor | None = None
    leftpad: Tensor | None = None

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    def clamped(self, lengths: Tensor) -> Tensor:
        """The lengths as `attention_with_kvcache` reads them."""
        return lengths.long().clamp(0, self.capacity)


class Rows(NamedTuple):
    """Queries or new keys: `(batch, seq, heads, dim)`, or packed if there are boundaries."""

    tensor: Tensor
    cu_seqlens: Tensor | None = None

    @property
    def batch(self) -> int:
        return self.tensor.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    def counts(self) -> int | Tensor:
        if self.cu_seqlens is None:
            return self.tensor.shape[1]
        return sequences.boundaries(self.cu_seqlens, self.tensor.shape[0]).diff()

    def spread(self, values: Tensor, counting: bool = False) -> Tensor:
        """For each row its sequence's value, plus its index there if `counting`. Padding gets 0."""
        row = torch.arange(self.tensor.shape[-3], device=values.device)
        if self.cu_seqlens is None:
            return values[:, None] + row * counting
        # Rows before the first sequence get the index 0, and rows after the last get batch + 1.
        bounds = sequences.boundaries(self.cu_seqlens, self.tensor.shape[0])
        sequence = torch.searchsorted(bounds, row, right=True)
        starts = torch.nn.functional.pad(values - bounds[:-1] * counting, (1, 1))
        return (starts[sequence] + row * counting) * ((sequence > 0) & (sequence <= self.batch))


def attend(
    q: Rows,
    cache: Cache,
    options: Options,
    k: Rows | None = None,
    v: Tensor | None = None,
    rotary: Rotary | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate, append and attend. Return `(out, lse)`."""
    if k is not None and cache.seqlens is None:
        raise ValueError("cache_seqlens must be given with k and v, got None")
    _check_indices(cache)
    page_table = _page_table(cache)
    lengths = lengths_of(cache, q.batch)
    if rotary is not None:
        q, k = _rotated(q, k, rotary, cache.clamped(lengths), options)
    new: Options = {"k": None if k is None else k.tensor, "v": v}
    if k is not None and k.cu_seqlens is not q.cu_seqlens:
        # The boundaries may differ, so a call without queries appends first.
        no_queries = k.tensor[..., :0, :]
        where: Options = {"page_table": page_table, "cu_seqlens_q": k.cu_seqlens}
        attention_with_kvcache(no_queries, cache.k, cache.v, lengths, **new, **where)
        new, lengths = {}, cache.clamped(lengths) + k.counts()
    return attention_with_kvcache(
        q.tensor,
        cache.k,
        cache.v,
        lengths,
        page_table=page_table,
        cu_seqlens_q=q.cu_seqlens,
        key_range=None if cache.leftpad is None else _keys_from(q.spread(cache.leftpad)),
        return_lse=True,
        **new,
        **options,
    )


def _check_indices(cache: Cache) -> None:
    """Those that are converted here, before `attention_with_kvcache` could check them."""
    if cache.batch_idx is not None:
        checks.check_indices(cache.k.device, "cache_batch_idx", cache.batch_idx)
        if cache.page_table is not None:
            checks.check_indices(cache.k.device, "page_table", cache.page_table)


def _page_table(cache: Cache) -> Tensor | None:
    if cache.batch_idx is None:
        return cache.page_table
    if cache.page_table is None:  # a dense cache is a paged one with one page for each sequence
        return cache.batch_idx[:, None]
    # An entry outside the table gets no pages, as it does in a dense cache.
    entries = cache.batch_idx.long()
    within = entries.clamp(0, cache.page_table.shape[0] - 1)
    return torch.where((entries == within)[:, None], as_int32(cache.page_table[within]), -1)


def lengths_of(cache: Cache, batch: int) -> Tensor:
    if isinstance(cache.seqlens, Tensor):
        return cache.seqlens
    length = cache.capacity if cache.seqlens is None else cache.seqlens
    return cache.k.new_full((batch,), length, dtype=torch.int32)


def _keys_from(lo: Tensor) -> Tensor:
    return torch.stack([lo, torch.full_like(lo, OPEN_SIDE)], -1)


def _rotated(
    q: Rows, k: Rows | None, rotary: Rotary, lengths: Tensor, options: Options
) -> tuple[Rows, Rows]:
    if k is None:
        raise ValueError("k and v must be given with rotary_cos and rotary_sin, got None")
    first = lengths if rotary.first_positions is None else rotary.first_positions
    # FlashAttention puts all of a sequence's queries at its first new position unless they are
    # masked by position.
    sides = [side for side in options["window"] or () if side is not None and side >= 0]
    q_positions = q.spread(first, counting=options["causal"] or len(sides) > 0)
    return (
        Rows(rotary.apply(q.tensor, q_positions), q.cu_seqlens),
        Rows(rotary.apply(k.tensor, k.spread(first, counting=True)), k.cu_seqlens),
    )
