"""The libraries that are timed, behind one signature. Each is imported only in its own process."""

from __future__ import annotations

import functools
import itertools
import os
import warnings
from collections.abc import Callable
from importlib.metadata import version
from typing import TYPE_CHECKING, NamedTuple

from grid import Cell

if TYPE_CHECKING:
    import torch
    from torch import Tensor

BACKEND_VARIABLE = "FA_BENCHMARK_BACKEND"  # how --backend reaches the worker processes

# (q, k, v, cell) -> out, all as (batch, seq, heads, dim).
Attention = Callable[["Tensor", "Tensor", "Tensor", Cell], "Tensor"]


class Contender(NamedTuple):
    label: str
    load: Callable[[], tuple[Attention, str]]  # the function and the library's version
    caches_on_disk: bool  # so other processes can compile for it


def _load_fa(*, deterministic: bool = False, by_key_range: bool = False) -> tuple[Attention, str]:
    import fa_core

    backend = os.environ.get(BACKEND_VARIABLE)
    options = {"backend": backend, "deterministic": deterministic}

    def attention(q: Tensor, k: Tensor, v: Tensor, cell: Cell) -> Tensor:
        if by_key_range:
            return fa_core.attention(q, k, v, key_range=_key_range(cell, q.device), **options)
        window = (cell.window - 1, 0) if cell.window else None
        if not cell.packed:
            return fa_core.attention(q, k, v, causal=cell.causal, window=window, **options)
        bounds, rows = _boundaries(cell, q.device), (x.squeeze(0) for x in (q, k, v))
        return fa_core.attention_varlen(*rows, bounds, bounds, causal=True, **options)[None]

    return attention, version("fa-core") + (f" with the backend {backend}" if backend else "")


def _load_fa4() -> tuple[Attention, str]:
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # read on import
    warnings.filterwarnings("ignore", "Argument aux_data")  # a screenful for each of its compiles
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    def attention(q: Tensor, k: Tensor, v: Tensor, cell: Cell) -> Tensor:
        window = (cell.window - 1, 0) if cell.window else (None, None)
        if not cell.packed:
            return flash_attn_func(q, k, v, causal=cell.causal, window_size=window)[0]
        bounds, longest = _boundaries(cell, q.device), max(cell.lengths())
        out, _ = flash_attn_varlen_func(
            *(x.squeeze(0) for x in (q, k, v)),
            cu_seqlens_q=bounds,
            cu_seqlens_k=bounds,
            max_seqlen_q=longest,
            max_seqlen_k=longest,
            causal=True,
        )
        return out[None]

    return attention, version("flash-attn-4")


@functools.cache
def _boundaries(cell: Cell, device: torch.device) -> Tensor:
    import torch

    return torch.tensor([0, *itertools.accumulate(cell.lengths())], device=device).int()


@functools.cache
def _key_range(cell: Cell, device: torch.device) -> Tensor:
    import torch

    bounds = _boundaries(cell, device)
    lo = bounds[:-1].repeat_interleave(bounds.diff())
    hi = torch.arange(1, cell.seq + 1, device=device) if cell.causal else lo * 0 + cell.seq
    lo = lo.maximum(hi - (cell.window or cell.seq))
    return torch.stack((lo, hi), -1).int().repeat(cell.batch, 1, 1)


def _sdpa(backend_name: str) -> Attention:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    backend = getattr(SDPBackend, backend_name)

    def attention(q: Tensor, k: Tensor, v: Tensor, cell: Cell) -> Tensor:
        if cell.packed or cell.window:
            raise NotImplementedError("it takes neither packing nor a window")
        grouped = q.shape[2] != k.shape[2]
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(q, k, v, is_causal=cell.causal, enable_gqa=grouped)
        return out.transpose(1, 2)

    return attention


def _load_cudnn() -> tuple[Attention, str]:
    import torch

    number = torch.backends.cudnn.version()
    if number is None:
        raise RuntimeError("this PyTorch has no cuDNN")
    return _sdpa("CUDNN_ATTENTION"), f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def _load_fa2() -> tuple[Attention, str]:
    import torch

    return _sdpa("FLASH_ATTENTION"), f"in PyTorch {torch.__version__}"


OURS = "fa"
CONTENDERS = {
    OURS: Contender("fa", _load_fa, caches_on_disk=True),
    "range": Contender("fa by key_range", functools.partial(_load_fa, by_key_range=True), True),
    "det": Contender("fa, deterministic", functools.partial(_load_fa, deterministic=True), True),
    "fa4": Contender("FlashAttention-4", _load_fa4, caches_on_disk=True),
    "cudnn": Contender("cuDNN", _load_cudnn, caches_on_disk=False),
    "fa2": Contender("FlashAttention-2", _load_fa2, caches_on_disk=False),
}
