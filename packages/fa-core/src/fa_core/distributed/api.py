"""The public functions of `fa_core.distributed`."""

from __future__ import annotations

from typing import Literal, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fa_core.api import checks
from fa_core.api.options import Window, make_call
from fa_core.backend import FP8, Call, collectives
from fa_core.backend.agreement import agreed
from fa_core.backend.checks import check_flag, check_tensor, is_integer
from fa_core.backend.sharding import named
from fa_core.distributed import heads, ring_ops

_RING_MARGIN = 8


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    layout: str = "contiguous",
    method: str | None = None,
    cu_seqlens: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    sm_margin: int | None = None,
    return_lse: Literal[False] = False,
    backend: str | None = None,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    layout: str = "contiguous",
    method: str | None = None,
    cu_seqlens: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    sm_margin: int | None = None,
    return_lse: Literal[True],
    backend: str | None = None,
) -> tuple[Tensor, Tensor]: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    layout: str = "contiguous",
    method: str | None = None,
    cu_seqlens: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    sm_margin: int | None = None,
    return_lse: bool,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    layout: str = "contiguous",
    method: str | None = None,
    cu_seqlens: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    key_range: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    sm_margin: int | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`fa_core.attention` over a sharded sequence. Every rank of the group must call it.

    Masks are those of the whole sequence. The other options are as on one device.

    Args:
        q: This rank's `(batch, shard, heads, dim)`. All ranks have the same shapes.
        k: `(batch, shard_k, kv_heads, dim)`.
        v: `(batch, shard_k, kv_heads, dim_v)`.
        group: The ranks that share the sequence; by default all.
        layout: `"contiguous"` or `"zigzag"`: which tokens a rank holds. See `shard`.
        method: `"heads"` exchanges heads, and `"ring"` passes K and V round. The default is the
            first if the number of ranks divides `kv_heads`.
        cu_seqlens: Integer `(documents + 1,)`, the boundaries of documents packed into a batch
            of 1. They count in the whole sequence, and are the same on every rank.
        key_range: This rank's `(batch, shard, 2)`. It counts keys from the start of the whole
            sequence, or of the row's document.
        sinks: `(heads,)`, the same on every rank. Its gradient is the sum of the ranks'.
        sm_margin: By default the ring leaves 8 multiprocessors to its transfers, and head
            exchange none.

    Returns:
        This rank's shard of `out`, or of `(out, lse)`.
    """
    ranks = collectives.resolve(group)
    q, k, v, key_range = agreed(
        ranks,
        "attention",
        {"q": q, "k": k, "v": v, "key_range": key_range},
        layout=layout,
        method=method,
        cu_seqlens=cu_seqlens,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        deterministic=deterministic,
        return_lse=return_lse,
        backend=backend,
    )
    call = make_call(
        q,
        k,
        v,
        causal=causal,
        window=window,
        key_range=key_range,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        deterministic=deterministic,
        backend=backend,
        sm_margin=0 if sm_margin is None else sm_margin,
    )
    call = checks.checked(call)
    if call.k.dtype == FP8:
        raise TypeError("distributed attention does not support FP8: dequantise q, k and v first")
    if cu_seqlens is not None:
        call = _with_documents(call, cu_seqlens)
    check_flag("return_lse", return_lse)
    placed = named(layout, ranks)
    placed.check_shard("q", q.shape[1])
    placed.check_shard("k", k.shape[1])

    if _exchanges_heads(method, k.shape[2], ranks.size):
        out, lse = heads.attend(call, placed, return_lse)
    else:
        if sm_margin is None and ranks.size > 1:
            call = call._replace(sm_margin=_RING_MARGIN)
        out, lse = ring_ops.attend(call, placed)
    return (out, lse) if return_lse and lse is not None else out


def shard(
    x: Tensor, dim: int = 1, *, group: ProcessGroup | None = None, layout: str = "contiguous"
) -> Tensor:
    """A copy of this rank's part of `x`, whose axis `dim` is the whole sequence. Nothing is sent.

    With `"contiguous"`, rank `r` of `n` has the `r`th of `n` equal chunks. With `"zigzag"` it has
    the `r`th and the `r`th from the end of `2 * n`, which evens out causal work.
    """
    placed = named(layout, collectives.resolve(group))
    dim = _axis(x, dim)
    _, rank, size = placed.group
    if x.shape[dim] % (size * placed.chunks_per_rank) != 0:
        raise ValueError(
            f"x must have a multiple of {size * placed.chunks_per_rank} tokens on axis {dim} for "
            f"layout={layout!r} on {size} ranks, got {x.shape[dim]}: pad the sequence"
        )
    chunks = placed.chunks(rank, x.shape[dim] // size)
    return torch.cat([x.narrow(dim, chunk.start, chunk.length) for chunk in chunks], dim)


def unshard(
    x: Tensor, dim: int = 1, *, group: ProcessGroup | None = None, layout: str = "contiguous"
) -> Tensor:
    """The inverse of `shard`: the whole sequence, on every rank. Every rank must call it.

    The gradient of a shard is the sum of what the ranks' results send back to it.
    """
    ranks = collectives.resolve(group)
    (x,) = agreed(ranks, "unshard", {"x": x}, dim=dim, layout=layout)
    placed, dim = named(layout, ranks), _axis(x, dim)
    placed.check_shard("x", x.shape[dim])
    # The backends carry neither of these two.
    sent = x.int() if x.dtype in (torch.bool, torch.int16) else x
    return placed.gather(sent, dim).to(x.dtype).contiguous()


def _axis(x: Tensor, dim: int) -> int:
    check_tensor("x", x)
    if not is_integer(dim):
        raise TypeError(f"dim must be an integer, got {type(dim).__name__}")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim must be an axis of x, which has shape {tuple(x.shape)}, got {dim}")
    return range(x.ndim)[dim]


def _with_documents(call: Call, cu_seqlens: Tensor) -> Call:
    q, k = call.q, call.k
    checks.check_boundaries(q.device, "cu_seqlens", cu_seqlens)
    if q.shape[0] != 1:
        raise ValueError(f"with cu_seqlens the batch size must be 1, got {q.shape[0]}")
    if k.shape[1] != q.shape[1]:
        raise ValueError(f"with cu_seqlens k must have q's {q.shape[1]} tokens, got {k.shape[1]}")
    return call._replace(cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens)


def _exchanges_heads(method: object, kv_heads: int, ranks: int) -> bool:
    if method not in (None, "heads", "ring"):
        raise ValueError(f'method must be None, "heads" or "ring", got {method!r}')
    if kv_heads % ranks == 0:
        return method != "ring"
    if method == "heads":
        raise ValueError(
            f'with method="heads" k must have a multiple of {ranks} heads, one for each rank, '
            f"got {kv_heads}"
        )
    return False
