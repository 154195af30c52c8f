"""One call of `scaled_dot_product_attention`. Its sizes may be symbolic."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class SdpaArguments(NamedTuple):
    """With the op's names and defaults, and after autocast."""

    query: Tensor  # (..., heads, seq_q, dim)
    key: Tensor  # (..., kv_heads, seq_k, dim)
    value: Tensor  # (..., kv_heads, seq_k, dim_v)
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def batch_shape(self) -> tuple[int, ...]:
        """The axes before the heads, broadcast. They fit only if each input broadcasts to this."""
        sizes = zip(*(x.shape[:-3] for x in self[:3]), strict=True)
        return tuple(q if q != 1 else k if k != 1 else v for q, k, v in sizes)
