"""FlashAttention's rotary embedding outside attention, as PyTorch operations."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fa_core.api import checks
from fa_core.backend import Rotary, sequences
from fa_core.compat.options import refuse

__all__ = ["RotaryEmbedding", "apply_rotary", "apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turn the leading `2 * cos.shape[1]` columns of `x` by each row's position plus the offset.

    `x` is `(batch, seq, heads, dim)`, or `(total, heads, dim)` with `cu_seqlens`.
    """
    _check_shapes(x, cos, sin, cu_seqlens)
    batch = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    needed = x.shape[1] if cu_seqlens is None else max_seqlen or 1
    if isinstance(seqlen_offsets, Tensor):
        checks.check_indices(x.device, "seqlen_offsets", seqlen_offsets)
        checks.check_broadcast("seqlen_offsets", seqlen_offsets.shape, (batch,), "(batch,)")
        offsets = seqlen_offsets.expand(batch)
    else:
        needed += seqlen_offsets
        offsets = torch.full((batch,), seqlen_offsets, device=x.device)
    if needed > cos.shape[0]:
        raise ValueError(f"cos and sin must have {needed} positions, got {cos.shape[0]}")
    rotary = Rotary(cos.detach(), sin.detach(), None, bool(interleaved), True)
    turned = rotary.turned(x, sequences.spread(offsets, x, cu_seqlens, counting=True))
    if not inplace:
        return turned
    # Past autograd, which forbids writes to the parts of an unbound qkv. The result has the graph.
    x.data.copy_(turned.detach())
    return turned if turned.requires_grad else x


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb` in another order. With `conjugate` it turns the other way."""
    where = (seqlen_offsets, cu_seqlens, max_seqlen)
    return apply_rotary_emb(x, cos, -sin if conjugate else sin, interleaved, inplace, *where)


class RotaryEmbedding(nn.Module):
    """Turns queries and keys in place. Subclasses in model code use its underscored names."""

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        refuse(scale_base=scale_base)
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = torch.empty(0, dim // 2)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim
        return (self.base**exponents).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        if seqlen <= self._seq_len_cached and (table.device, table.dtype) == (device, dtype):
            return
        self._seq_len_cached = max(seqlen, self._seq_len_cached)
        is_rounded = self.inv_freq.dtype != torch.float32  # by a cast of the whole model
        frequencies = self._compute_inv_freq(device) if is_rounded else self.inv_freq.to(device)
        angles = torch.arange(self._seq_len_cached, device=device)[:, None] * frequencies
        self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return `qkv`, or `(q, kv)` if `kv` is given and the first argument is q alone."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is None and not self._seq_len_cached:
            raise ValueError("max_seqlen must be given with a tensor as seqlen_offset, got None")
        self._update_cos_sin_cache(max_seqlen or 0, qkv.device, qkv.dtype)
        if kv is not None:
            q = self._turned(qkv, qkv.shape[2], seqlen_offset)
            return q, self._turned(kv, kv.shape[3], seqlen_offset)
        if qkv.ndim == 5:
            return self._turned(qkv, 2 * qkv.shape[3], seqlen_offset)
        if num_heads_q is None or (qkv.shape[2] - num_heads_q) % 2:
            raise ValueError(
                f"num_heads_q must leave k and v equal shares of qkv's {qkv.shape[2]} heads, "
                f"got {num_heads_q}"
            )
        return self._turned(qkv, (qkv.shape[2] + num_heads_q) // 2, seqlen_offset)

    def _turned(self, x: Tensor, heads: int, offset: int | Tensor) -> Tensor:
        """`x` with so many of its heads turned, counted through its stacked parts."""
        flat, tables = x.flatten(2, -2), (self._cos_cached, self._sin_cached)
        turned = apply_rotary_emb(flat[:, :, :heads], *tables, self.interleaved, False, offset)
        result = torch.cat([turned, flat[:, :, heads:]], 2).view(x.shape)
        x.data.copy_(result.detach())
        return result if result.requires_grad else x


def _check_shapes(x: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor | None) -> None:
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            "x must be (batch, seq, heads, dim), or (total, heads, dim) with cu_seqlens, "
            f"got shape {tuple(x.shape)}"
        )
    checks.check_tensor_on(x.device, "cos", cos)
    checks.check_tensor_on(x.device, "sin", sin)
    if cos.ndim != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin must both have shape (positions, at most {x.shape[-1] // 2}), "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
