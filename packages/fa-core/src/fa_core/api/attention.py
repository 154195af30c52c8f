"""The public attention functions."""

from __future__ import annotations

from typing import Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from fa_core import dispatch, ops
from fa_core.api import cache_checks, checks
from fa_core.api.block_mask import BlockMask
from fa_core.api.options import (
    CacheKeywords,
    DenseKeywords,
    PackedKeywords,
    Scale,
    Window,
    make_call,
)
from fa_core.backend import Device
from fa_core.dispatch.explanation import Explanation
from fa_core.ops import execution


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[DenseKeywords],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    *,
    return_lse: Literal[True],
    **options: Unpack[DenseKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor | None, *, return_lse: bool, **options: Unpack[DenseKeywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    *,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    key_indices: Tensor | None = None,
    mask: BlockMask | None = None,
    dim_v: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    out: Tensor | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over a batch of sequences of one length.

    Args:
        q: `(batch, seq_q, heads, dim)`.
        k: `(batch, seq_k, kv_heads, dim)`. Query head `h` reads head `h // (heads // kv_heads)`.
        v: `(batch, seq_k, kv_heads, dim_v)`, or None with `dim_v`.
        causal: Row `i` sees no key after its position, which is `i + seq_k - seq_q`.
        window: `(left, right)`, how many keys a row sees before and after its position.
            None or a negative number leaves a side open.
        key_range: Integer `(batch, seq_q, 2)`. Each row sees only the keys in its `[lo, hi)`.
        key_indices: Integer `(batch, seq_q, kv_heads or 1, count)`. Each row sees only these keys.
            An entry outside the sequence is no key, and a key that is listed twice counts twice.
        mask: From `block_mask`. A row sees only the keys that this and the other masks all leave.
        dim_v: For latent attention, in which the values are `k[..., :dim_v]`.
        scale: The factor on the dot products; `dim ** -0.5` by default.
        softcap: Replaces each scaled score `x` with `softcap * tanh(x / softcap)`.
        sinks: `(heads,)`, one logit per head that joins the softmax's denominator.
        bias: Added to the capped scores, and broadcast to `(batch, heads, seq_q, seq_k)`. If it is
            boolean, a row sees only the keys where it is True.
        alibi_slopes: `(heads,)` or `(batch, heads)`. Subtracts from each score the slope times the
            key's distance from the row's position.
        dropout_p: The probability of dropping each weight. Pass 0 when evaluating.
        q_scale: For a `float8_e4m3fn` q, whose true value is the stored one times this: a number,
            or an fp32 tensor of shape `()`, `(kv_heads,)` or `(batch, kv_heads)`. k and v must be
            FP8 too. The result is bf16, or has the dtype of `out`.
        k_scale: The same for an FP8 k, beside an FP8 v and any q. FP8 has no gradients.
        v_scale: The same for v.
        out: A tensor of any strides that takes the result and is returned. Not with gradients.
        deterministic: Makes gradients repeat bit for bit.
        sm_margin: Leaves so many multiprocessors free for other streams, such as NCCL's.
        return_lse: Also returns the log of each row's denominator, `(batch, heads, seq_q)`.
        backend: Forces a backend, such as `"sm90"` or `"reference"`.

    Returns:
        `out`, `(batch, seq_q, heads, dim_v)`, or `(out, lse)`. A row that sees no key is 0.
    """
    arguments = (  # of `make_call`
        q,
        k,
        v,
        causal,
        window,
        key_range,
        scale,
        softcap,
        sinks,
        bias,
        alibi_slopes,
        q_scale,
        k_scale,
        v_scale,
        out,
        deterministic,
        backend,
        dim_v,
        key_indices,
        sm_margin,
        dropout_p,
        mask,
    )
    out, lse = ops.make_and_attend(make_call, arguments, out, checks.checked)
    return (out, lse) if return_lse else out


@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[PackedKeywords],
) -> Tensor: ...
@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[PackedKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: bool,
    **options: Unpack[PackedKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    key_indices: Tensor | None = None,
    dim_v: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    out: Tensor | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over sequences packed end to end. The options are those of `attention`.

    Args:
        q: `(total_q, heads, dim)`.
        k: `(total_k, kv_heads, dim)`.
        v: `(total_k, kv_heads, dim_v)`, or None with `dim_v`.
        cu_seqlens_q: Integer `(sequences + 1,)`. Sequence `i` has the query rows from
            `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`. Rows in no sequence give 0.
        cu_seqlens_k: The same for the keys and values.
        max_seqlen_q: Accepted for callers that have it, and never read.
        max_seqlen_k: Likewise.
        key_range: Integer `(total_q, 2)`, counted from the first key of the row's sequence.
        key_indices: Integer `(total_q, kv_heads or 1, count)`, counted likewise.
        bias: Broadcast to `(heads, total_q, total_k)`. What lies between sequences is not used.

    Returns:
        `out`, `(total_q, heads, dim_v)`, or `(out, lse)` with `lse` of shape `(heads, total_q)`.
    """
    arguments = (  # of `make_call`
        q,
        k,
        v,
        causal,
        window,
        key_range,
        scale,
        softcap,
        sinks,
        bias,
        alibi_slopes,
        q_scale,
        k_scale,
        v_scale,
        out,
        deterministic,
        backend,
        dim_v,
        key_indices,
        sm_margin,
        dropout_p,
        None,  # mask
        cu_seqlens_q,
        cu_seqlens_k,
    )
    out, lse = ops.make_and_attend(make_call, arguments, out, checks.checked_packed)
    return (out, lse) if return_lse else out


@overload
def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    cache_seqlens: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[CacheKeywords],
) -> Tensor: ...
@overload
def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    cache_seqlens: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[CacheKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    cache_seqlens: Tensor,
    *,
    return_lse: bool,
    **options: Unpack[CacheKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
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
    key_indices: Tensor | None = None,
    dim_v: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    out: Tensor | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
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
        v_cache: The same, with the values' head dim, or None with `dim_v`.
        cache_seqlens: Integer `(batch,)`, the lengths before the append. It is not modified.
        k: Keys to append: `(batch, new, kv_heads, dim)`, or one for each packed query row. An FP8
            cache stores FP8 rows as they are, and others divided by `k_scale` and saturated.
        v: Their values, unless `dim_v` is given.
        page_table: Integer `(batch, pages_per_sequence)`. Key `j` of sequence `b` is row
            `j % page_size` of page `page_table[b, j // page_size]`.
        cu_seqlens_q: Integer `(batch + 1,)`, the boundaries of packed queries.
        num_splits: The most parts to cut a sequence's keys into. By default the backend chooses.
        bias: Has a column for each key of the capacity.
        deterministic: Makes a sequence's result independent of the rest of the batch.

    Returns:
        `out` or `(out, lse)`, shaped as for `attention` or, if packed, for `attention_varlen`.
    """
    arguments = (  # of `make_call`
        q,
        k_cache,
        v_cache,
        causal,
        window,
        key_range,
        scale,
        softcap,
        sinks,
        bias,
        alibi_slopes,
        q_scale,
        k_scale,
        v_scale,
        out,
        deterministic,
        backend,
        dim_v,
        key_indices,
        sm_margin,
        0,  # dropout_p
        None,  # mask
        cu_seqlens_q,
        None,  # cu_seqlens_k
        cache_seqlens,
        page_table,
        k,
        v,
        num_splits,
    )
    out, lse = ops.make_and_attend(make_call, arguments, out, cache_checks.checked)
    return (out, lse) if return_lse else out


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    *,
    cache_seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    num_splits: int | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    key_indices: Tensor | None = None,
    mask: BlockMask | None = None,
    dim_v: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    out: Tensor | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_lse: bool = False,
    backend: str | None = None,
) -> Explanation:
    """Say which backend would run a call and why the others decline. Nothing is run or compiled.

    Takes the arguments of `attention` or of `attention_varlen`. With `cache_seqlens`, it explains
    a call of `attention_with_kvcache`: `k` and `v` are then the caches.
    """
    call = make_call(
        q,
        k,
        v,
        causal,
        window,
        key_range,
        scale,
        softcap,
        sinks,
        bias,
        alibi_slopes,
        q_scale,
        k_scale,
        v_scale,
        out,
        deterministic,
        backend,
        dim_v,
        key_indices,
        sm_margin,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        cache_seqlens=cache_seqlens,
        page_table=page_table,
        num_splits=num_splits,
        dropout_p=dropout_p,
        mask=mask,
    )
    if cache_seqlens is None:
        if page_table is not None or num_splits is not None:
            raise ValueError("cache_seqlens must be given with page_table or num_splits, got None")
        packed = cu_seqlens_q is not None or cu_seqlens_k is not None
        call = checks.checked(call, out, packed=packed)
    else:
        if cu_seqlens_k is not None:
            raise ValueError("cu_seqlens_k must be None if cache_seqlens is given, got a tensor")
        if dropout_p:
            raise ValueError(f"dropout_p must be 0 if cache_seqlens is given, got {dropout_p}")
        call = cache_checks.checked(call, out)
    return dispatch.explain(execution.problem_of(call), Device.of(q.device), backend, q.device)
