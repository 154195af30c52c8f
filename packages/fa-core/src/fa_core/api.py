"""The public attention functions."""

from __future__ import annotations

from typing import Literal, overload

from torch import Tensor

from fa_core import arguments, autograd, dispatch, ops, shortcut
from fa_core.arguments import Window
from fa_core.backend import Problem
from fa_core.explanation import Explanation
from fa_core.kvcache import arguments as cache_arguments
from fa_core.kvcache import ops as cache_ops
from fa_core.modifiers import arguments as modifier_arguments
from fa_core.modifiers import ops as modifier_ops
from fa_core.modifiers.arguments import dropout_probability


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0,
    deterministic: bool = False,
    return_lse: Literal[False] = False,
    backend: str | None = None,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0,
    deterministic: bool = False,
    return_lse: Literal[True],
    backend: str | None = None,
) -> tuple[Tensor, Tensor]: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0,
    deterministic: bool = False,
    return_lse: bool,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over a batch of sequences of one length.

    Args:
        q: `(batch, seq_q, heads, dim)`.
        k: `(batch, seq_k, kv_heads, dim)`. Query head `h` reads head `h // (heads // kv_heads)`.
        v: `(batch, seq_k, kv_heads, dim_v)`.
        causal: Row `i` sees no key after its position, which is `i + seq_k - seq_q`.
        window: `(left, right)`, how many keys a row sees before and after its position.
            None or a negative number leaves a side open.
        key_range: Integer `(batch, seq_q, 2)`. Each row sees only the keys in its `[lo, hi)`.
        scale: The factor on the dot products; `dim ** -0.5` by default.
        softcap: Replaces each scaled score `x` with `softcap * tanh(x / softcap)`.
        sinks: `(heads,)`, one logit per head that joins the softmax's denominator.
        bias: Added to the capped scores, and broadcast to `(batch, heads, seq_q, seq_k)`. If it is
            boolean, a row sees only the keys where it is True.
        alibi_slopes: `(heads,)` or `(batch, heads)`. Subtracts from each score the slope times the
            key's distance from the row's position.
        dropout_p: The probability of dropping each weight. Pass 0 when evaluating.
        deterministic: Makes gradients repeat bit for bit.
        return_lse: Also returns the log of each row's denominator, `(batch, heads, seq_q)`.
        backend: Forces a backend, such as `"sm90"` or `"reference"`.

    Returns:
        `out`, `(batch, seq_q, heads, dim_v)`, or `(out, lse)`. A row that sees no key is 0.
    """
    options = (scale, softcap, causal, window, deterministic, backend)
    is_plain = key_range is None and sinks is None and bias is None and alibi_slopes is None
    if is_plain and shortcut.is_open(q, k, v, backend) and not dropout_probability(dropout_p):
        out, lse = shortcut.attend(q, k, v, *options)
    else:
        inputs = arguments.prepare(q, k, v, None, key_range, sinks, *options)
        out, lse = _attend(inputs, bias, alibi_slopes, dropout_p)
    return (out, lse) if return_lse else out


@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0,
    deterministic: bool = False,
    return_lse: Literal[False] = False,
    backend: str | None = None,
) -> Tensor: ...


@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0,
    deterministic: bool = False,
    return_lse: Literal[True],
    backend: str | None = None,
) -> tuple[Tensor, Tensor]: ...


@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0,
    deterministic: bool = False,
    return_lse: bool,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]: ...


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over sequences packed end to end. The options are those of `attention`.

    Args:
        q: `(total_q, heads, dim)`.
        k: `(total_k, kv_heads, dim)`.
        v: `(total_k, kv_heads, dim_v)`.
        cu_seqlens_q: Integer `(sequences + 1,)`. Sequence `i` has the query rows from
            `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`. Rows in no sequence give 0.
        cu_seqlens_k: The same for the keys and values.
        max_seqlen_q: Accepted for callers that have it, and never read.
        max_seqlen_k: Likewise.
        key_range: Integer `(total_q, 2)`, counted from the first key of the row's sequence.
        bias: Broadcast to `(heads, total_q, total_k)`. What lies between sequences is not used.

    Returns:
        `out`, `(total_q, heads, dim_v)`, or `(out, lse)` with `lse` of shape `(heads, total_q)`.
    """
    cu_seqlens = (cu_seqlens_q, cu_seqlens_k)
    inputs = arguments.prepare(
        q,
        k,
        v,
        cu_seqlens,
        key_range,
        sinks,
        scale,
        softcap,
        causal,
        window,
        deterministic,
        backend,
    )
    out, lse = _attend(inputs, bias, alibi_slopes, dropout_p)
    return (out, lse) if return_lse else out


def _attend(
    inputs: ops.Inputs, bias: Tensor | None, alibi_slopes: Tensor | None, dropout_p: float
) -> tuple[Tensor, Tensor]:
    modifiers = modifier_arguments.prepare(inputs, bias, alibi_slopes, dropout_p)
    return autograd.attend(inputs) if modifiers is None else modifier_ops.attend(modifiers, inputs)


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Explanation:
    """Say which backend would run a call and why the others decline. Nothing is run or compiled.

    Takes the arguments of `attention` or of `attention_varlen`. With `cache_seqlens`, it explains
    a call of `attention_with_kvcache`: `k` and `v` are then the caches.
    """
    options = (key_range, sinks, scale, softcap, causal, window, deterministic, backend)
    if cache_seqlens is None:
        if page_table is not None or num_splits is not None:
            raise ValueError("cache_seqlens must be given with page_table or num_splits, got None")
        dense = cu_seqlens_q is None and cu_seqlens_k is None
        cu_seqlens = None if dense else (cu_seqlens_q, cu_seqlens_k)
        inputs = arguments.prepare(q, k, v, cu_seqlens, *options)
        fields = ops.problem_fields(inputs)
        if modifiers := modifier_arguments.prepare(inputs, bias, alibi_slopes, dropout_p):
            fields = modifier_ops.problem_fields(modifiers, inputs)
    else:
        if cu_seqlens_k is not None:
            raise ValueError("cu_seqlens_k must be None if cache_seqlens is given, got a tensor")
        if dropout_p:
            raise ValueError(f"dropout_p must be 0 if cache_seqlens is given, got {dropout_p}")
        cache = (k, v, cache_seqlens, None, None, page_table, cu_seqlens_q, num_splits)
        fields = cache_ops.problem_fields(
            cache_arguments.prepare(q, *cache, bias, alibi_slopes, *options)
        )
    return dispatch.explain(Problem(*fields), dispatch.describe_device(q.device), backend, q.device)
