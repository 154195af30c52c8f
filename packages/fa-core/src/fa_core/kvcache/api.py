"""The public function."""

from __future__ import annotations

from typing import Literal, overload

from torch import Tensor

from fa_core.arguments import Window
from fa_core.kvcache import arguments, ops


@overload
def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    num_splits: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: Literal[False] = False,
    backend: str | None = None,
) -> Tensor: ...


@overload
def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    num_splits: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: Literal[True],
    backend: str | None = None,
) -> tuple[Tensor, Tensor]: ...


@overload
def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    num_splits: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]: ...


def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    num_splits: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Append `k` and `v` to a cache in place, then attend to it. For inference only.

    The options not named below are those of `attention`. A sequence's `seq_k` is its length after
    the append, so its last query row sits at its last key.

    Args:
        q: `(batch, seq_q, heads, dim)`, or `(total_q, heads, dim)` with `cu_seqlens_q`.
        k_cache: `(batch, capacity, kv_heads, dim)`, or `(pages, page_size, kv_heads, dim)` with
            `page_table`.
        v_cache: The same, with `dim_v`.
        cache_seqlens: Integer `(batch,)`, the lengths before the append. It is not modified.
        k: Keys to append: `(batch, new, kv_heads, dim)`, or one for each packed query row.
        v: Their values.
        page_table: Integer `(batch, pages_per_sequence)`. Key `j` of sequence `b` is row
            `j % page_size` of page `page_table[b, j // page_size]`.
        cu_seqlens_q: Integer `(batch + 1,)`, the boundaries of packed queries.
        num_splits: The most parts to cut a sequence's keys into. By default the backend chooses.
        bias: Has a column for each key of the capacity.
        deterministic: Makes a sequence's result independent of the rest of the batch.

    Returns:
        `out` or `(out, lse)`, shaped as for `attention` or, if packed, for `attention_varlen`.
    """
    cache = (k_cache, v_cache, cache_seqlens, k, v, page_table, cu_seqlens_q, num_splits)
    options = (key_range, sinks, scale, softcap, causal, window, deterministic, backend)
    out, lse = ops.attend(arguments.prepare(q, *cache, bias, alibi_slopes, *options))
    return (out, lse) if return_lse else out
