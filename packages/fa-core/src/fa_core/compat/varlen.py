"""`flash_attn_varlen_func` of FlashAttention 3 and 4, where each side is dense or packed and may
be used only in part. Nothing here waits for the device."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fa_core.api import checks
from fa_core.api.attention import attention, attention_varlen
from fa_core.backend import Call, sequences
from fa_core.compat import chunks, kvcache, latent
from fa_core.compat.kvcache import Cache, Rows
from fa_core.compat.options import Options, for_parts

_BY_ROW = ("qv", "key_indices")  # the options that are dense or packed as q is


class Lengths(NamedTuple):
    cu_seqlens: Tensor | None
    used: Tensor | None = None  # how many of each sequence's rows count, from its start

    @property
    def is_plain(self) -> bool:
        return self.cu_seqlens is None and self.used is None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: Lengths,
    keys: Lengths,
    options: Options,
    page_table: Tensor | None = None,
    chunk: int = 0,
) -> tuple[Tensor, Tensor]:
    """Return `(out, lse)`, dense or packed as `q` is."""
    if page_table is not None:
        lengths = keys.used
        if lengths is None and keys.cu_seqlens is not None:
            lengths = keys.cu_seqlens.diff()
        cache, sinks = Cache(k, v, lengths, page_table), options.get("sinks")
        if sinks is None or not _trains(sinks):
            return _on_cache(q, cache, rows, options, chunk)
        out, lse = _on_cache(q, cache, rows, {**options, "sinks": sinks.detach()}, chunk)
        return _with_gradient_for(sinks, out, lse)
    if rows.is_plain and keys.is_plain:
        return attend_dense(q, k, v, options, chunk)
    trains = _trains(q, k, v, options.get("sinks"), options.get("qv"))
    if keys.cu_seqlens is None and rows.used is None and not trains:
        return _on_cache(q, Cache(k, v, keys.used), rows, options, chunk)

    cu_seqlens_q, cu_seqlens_k = _boundaries(q, rows), _boundaries(k, keys)
    if rows.used is not None or keys.used is not None:
        # Each sequence becomes three: its used part, its other rows, and its other keys. The
        # last two have nothing to attend to, so their outputs and gradients are 0.
        cu_seqlens_q = _joined(cu_seqlens_q, _used_ends(cu_seqlens_q, rows), cu_seqlens_q[1:])
        cu_seqlens_k = _joined(cu_seqlens_k, *[_used_ends(cu_seqlens_k, keys)] * 2)
        options = for_parts(options, 3)
    packed = (_packed(q, rows), _packed(k, keys), _packed(v, keys))
    options = _packed_options(options, rows)
    if chunk:
        checks.checked_packed(Call(*packed, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k))
        seq_k = sequences.boundaries(cu_seqlens_k, packed[1].shape[0]).diff()
        options = {**options, "key_range": chunks.key_range(chunk, packed[0], cu_seqlens_q, seq_k)}
    out, lse = latent.attend(attention_varlen, *packed, cu_seqlens_q, cu_seqlens_k, **options)
    return _shaped_like(q, out, lse)


def attend_dense(
    q: Tensor, k: Tensor, v: Tensor, options: Options, chunk: int
) -> tuple[Tensor, Tensor]:
    if chunk:
        checks.checked(Call(q, k, v))  # a wrong shape is named before it is computed with
        seq_k = torch.full((q.shape[0],), k.shape[1], device=q.device)
        options = {**options, "key_range": chunks.key_range(chunk, q, None, seq_k)}
    return latent.attend(attention, q, k, v, **options)


def _on_cache(
    q: Tensor, cache: Cache, rows: Lengths, options: Options, chunk: int
) -> tuple[Tensor, Tensor]:
    if rows.used is None or cache.page_table is None:
        return kvcache.attend(Rows(q, rows.cu_seqlens), cache, options, chunk=chunk)
    # Each sequence becomes two: its used rows, and its other rows with no keys.
    cu_seqlens = _boundaries(q, rows)
    cu_seqlens = _joined(cu_seqlens, _used_ends(cu_seqlens, rows))
    lengths = kvcache.lengths_of(cache, cache.page_table.shape[0])
    lengths = torch.stack([lengths, torch.zeros_like(lengths)], 1).flatten()
    doubled = Cache(cache.k, cache.v, lengths, cache.page_table.repeat_interleave(2, 0))
    options = _packed_options(for_parts(options, 2), rows)
    packed = Rows(_packed(q, rows), cu_seqlens)
    return _shaped_like(q, *kvcache.attend(packed, doubled, options, chunk=chunk))


def _with_gradient_for(sinks: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """The same values. Raising a sink raises `lse` by its weight, and shrinks `out` as much."""
    weights = (sinks[:, None] - lse.masked_fill(lse == -math.inf, math.inf)).exp()
    rise = (weights - weights.detach()).to(lse.dtype)
    return (out * (1 - rise.mT[..., None])).to(out.dtype), lse + rise


def _trains(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _packed(x: Tensor, lengths: Lengths) -> Tensor:
    return x.flatten(0, 1) if lengths.cu_seqlens is None else x


def _packed_options(options: Options, rows: Lengths) -> Options:
    return {name: _packed(x, rows) if name in _BY_ROW else x for name, x in options.items()}


def _boundaries(x: Tensor, lengths: Lengths) -> Tensor:
    if lengths.cu_seqlens is not None:
        return lengths.cu_seqlens
    if x.ndim != 4:
        raise ValueError(
            "cu_seqlens_q or cu_seqlens_k must be given for a tensor that is not "
            f"(batch, seq, heads, dim), got None for shape {tuple(x.shape)}"
        )
    return torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device) * x.shape[1]


def _used_ends(cu_seqlens: Tensor, lengths: Lengths) -> Tensor:
    if lengths.used is None:
        return cu_seqlens[1:]
    return cu_seqlens[:-1] + torch.minimum(lengths.used.clamp(min=0), cu_seqlens.diff())


def _joined(cu_seqlens: Tensor, *cuts: Tensor) -> Tensor:
    """The boundaries, with these further ones inside each sequence."""
    return torch.cat([torch.stack([cu_seqlens[:-1], *cuts], 1).flatten(), cu_seqlens[-1:]])


def _shaped_like(q: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    if q.ndim == out.ndim:
        return out, lse
    rows = q.shape[:2]
    return out.unflatten(0, rows), lse.unflatten(1, rows).transpose(0, 1).contiguous()
