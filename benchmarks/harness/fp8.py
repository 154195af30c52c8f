"""The FP8 form of a case's q, k and v, with one scale for each KV head."""

import torch
from torch import Tensor

from harness.cases import AttentionCase

FP8 = torch.float8_e4m3fn


def quantised(case: AttentionCase, *inputs: Tensor) -> tuple[list[Tensor], dict[str, Tensor]]:
    """q, k and v as the case stores them, and the scales of those in FP8 by their keywords."""
    stored, scales = dict(zip("qkv", inputs, strict=True)), {}
    for name in case.fp8:
        stored[name], scales[f"{name}_scale"] = _quantise(stored[name], case.kv_heads)
    return list(stored.values()), scales


def dequantised(case: AttentionCase, *inputs: Tensor) -> list[Tensor]:
    """The values that the stored q, k and v stand for, in the dtype of `inputs`."""

    def round_trip(x: Tensor) -> Tensor:
        stored, scale = _quantise(x, case.kv_heads)
        wide = stored.float().to(torch.promote_types(x.dtype, torch.float32))
        _by_kv_head(wide, case.kv_heads).mul_(scale[:, None])
        return wide.to(x.dtype)

    return [round_trip(x) if name in case.fp8 else x for name, x in zip("qkv", inputs, strict=True)]


def _quantise(x: Tensor, kv_heads: int) -> tuple[Tensor, Tensor]:
    """Each KV head's largest magnitude becomes the format's."""
    wide = _by_kv_head(x.to(torch.float32, copy=True), kv_heads)
    amax = torch.linalg.vector_norm(wide, torch.inf, dim=2).amax(0)
    scale = amax / torch.finfo(FP8).max
    return wide.div_(scale[:, None]).view(x.shape).to(FP8), scale


def _by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    """A view as (tokens, kv_heads, rest). The query heads of a group share their scale."""
    return x.view(x.shape[0] * x.shape[1], kv_heads, -1)
