"""From the tensors of an op to what the dispatcher and the backends are told of them."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_core import sequences
from fa_core.backend import Modifiers
from fa_core.precision import lse_dtype


def bias_dtype(q: Tensor, bias: Tensor | None) -> torch.dtype | None:
    if bias is None:
        return None
    return bias.dtype if bias.dtype in (torch.bool, q.dtype) else lse_dtype(q.dtype)


def modifiers(
    q: Tensor, cu_seqlens_q: Tensor | None, bias: Tensor | None, alibi_slopes: Tensor | None
) -> Modifiers:
    """Without dropout or a gradient."""
    if bias is not None:
        bias = bias[(None,) * (4 - bias.ndim)].to(bias_dtype(q, bias))
    if alibi_slopes is not None:
        alibi_slopes = _by_token(q, cu_seqlens_q, alibi_slopes.to(lse_dtype(q.dtype)))
    return Modifiers(bias, alibi_slopes)


def _by_token(q: Tensor, cu_seqlens_q: Tensor | None, slopes: Tensor) -> Tensor:
    *batch, rows, heads, _ = q.shape
    slopes = torch.atleast_2d(slopes).expand(-1, heads).contiguous()
    if cu_seqlens_q is None or len(slopes) == 1:
        return slopes[:, None].expand(*batch or [1], rows, heads)
    ends = sequences.boundaries(cu_seqlens_q, rows)[1:-1]
    return slopes[torch.bucketize(torch.arange(rows, device=q.device), ends, right=True)][None]
