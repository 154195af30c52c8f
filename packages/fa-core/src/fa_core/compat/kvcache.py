"""`flash_attn_with_kvcache` of FlashAttention 2 and 3. Nothing here waits for the device."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fa_core.api import cache_checks, checks
from fa_core.api.attention import attention_with_kvcache
from fa_core.backend import OPEN_SIDE, Call, Rotary, in_place, sequences
from fa_core.backend.sequences import as_int32
from fa_core.compat import chunks, latent, rotary
from fa_core.compat.options import Options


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


def attend(
    q: Rows,
    cache: Cache,
    options: Options,
    k: Rows | None = None,
    v: Tensor | None = None,
    rotation: Rotary | None = None,
    chunk: int = 0,
) -> tuple[Tensor, Tensor]:
    """Rotate, append and attend. Return `(out, lse)`."""
    if k is None and v is not None:
        raise ValueError("k must be given with v, got None")
    if k is not None and cache.seqlens is None:
        raise ValueError("cache_seqlens must be given with k and v, got None")
    _check_indices(cache)
    page_table, lengths = _page_table(cache), lengths_of(cache, q.batch)
    key_range = None if cache.leftpad is None else _keys_from(cache.leftpad, q)
    if chunk:
        key_range = _own_chunks(chunk, q, cache._replace(page_table=page_table), lengths, k)
    # A call without queries appends if the boundaries may differ, or if `qv` may copy the caches.
    appends_first = k is not None and ("qv" in options or k.cu_seqlens is not q.cu_seqlens)
    if rotation is not None:
        if k is None:
            raise ValueError("k and v must be given with rotary_cos and rotary_sin, got None")
        rotation = rotary.checked(rotation, q.tensor, q.batch)
        if appends_first or _is_cast(q, k):
            (q, k), rotation = _rotated(q, k, rotation, cache, lengths), None
    new: Options = {} if k is None else {"k": k.tensor, "v": v}
    if k is not None and appends_first:
        _check_queries(q, cache._replace(page_table=page_table), lengths, options.get("qv"))
        no_queries = k.tensor[..., :0, :].to(q.tensor.dtype)
        where: Options = {"page_table": page_table, "cu_seqlens_q": k.cu_seqlens}
        scales: Options = {"k_scale": options.get("k_scale"), "v_scale": options.get("v_scale")}
        attention_with_kvcache(no_queries, cache.k, cache.v, lengths, **new, **where, **scales)
        new, lengths = {}, cache.clamped(lengths) + k.counts()
    arguments: Options = {
        "cache_seqlens": lengths,
        "page_table": page_table,
        "cu_seqlens_q": q.cu_seqlens,
        "key_range": key_range,
        **new,
        **options,
    }
    if rotation is not None:
        return rotary.attend(rotation, q.tensor, cache.k, cache.v, arguments)
    return latent.attend_to_cache(q.tensor, cache.k, cache.v, arguments)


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


def _keys_from(firsts: Tensor, q: Rows) -> Tensor:
    lo = sequences.spread(firsts, q.tensor, q.cu_seqlens)
    return torch.stack([lo, torch.full_like(lo, OPEN_SIDE)], -1)


def _check_queries(q: Rows, cache: Cache, lengths: Tensor, qv: Tensor | None = None) -> None:
    """So that a fault is named before anything is computed with it, or appended."""
    where: Options = {"page_table": cache.page_table, "cu_seqlens_q": q.cu_seqlens}
    cache_checks.checked(Call(q.tensor, cache.k, cache.v, cache_seqlens=lengths, **where))
    in_place.refuse_gradients("flash_attn_with_kvcache", "flash_attn_func", qv=qv)


def _own_chunks(chunk: int, q: Rows, cache: Cache, lengths: Tensor, k: Rows | None) -> Tensor:
    _check_queries(q, cache, lengths)
    seq_k = cache.clamped(cache.clamped(lengths) + (0 if k is None else k.counts()))
    return chunks.key_range(chunk, q.tensor, q.cu_seqlens, seq_k, cache.leftpad)


def _is_cast(q: Rows, k: Rows) -> bool:
    """A plan must not rotate after that, or the rows would be rounded twice."""
    return checks.would_autocast(q.tensor) or checks.would_autocast(k.tensor)


def _rotated(
    q: Rows, k: Rows, rotation: Rotary, cache: Cache, lengths: Tensor
) -> tuple[Rows, Rows]:
    call = Call(
        q.tensor,
        cache.k,
        cache.v,
        cu_seqlens_q=q.cu_seqlens,
        cache_seqlens=lengths,
        page_table=cache.page_table,
        new_k=k.tensor,
    )
    turned_q, turned_k = rotary.applied(rotation, call, k.cu_seqlens)
    return Rows(turned_q, q.cu_seqlens), Rows(turned_k, k.cu_seqlens)
