"""The libraries that are timed, behind one signature. Each is imported only in its own process."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from importlib.metadata import version
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

BACKEND_VARIABLE = "FA_BENCHMARK_BACKEND"  # how --backend reaches the worker processes

# (q, k, v, causal) -> out, all as (batch, seq, heads, dim).
Attention = Callable[["Tensor", "Tensor", "Tensor", bool], "Tensor"]


class Contender(NamedTuple):
    label: str
    load: Callable[[], tuple[Attention, str]]  # the function and the library's version
    caches_on_disk: bool  # so other processes can compile for it


def _load_fa() -> tuple[Attention, str]:
    import fa_core

    backend = os.environ.get(BACKEND_VARIABLE)

    def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        return fa_core.attention(q, k, v, causal=causal, backend=backend)

    return attention, version("fa-core") + (f" with the backend {backend}" if backend else "")


def _load_fa4() -> tuple[Attention, str]:
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # read on import
    warnings.filterwarnings("ignore", "Argument aux_data")  # a screenful for each of its compiles
    from flash_attn.cute import flash_attn_func

    def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        out, _ = flash_attn_func(q, k, v, causal=causal)
        return out

    return attention, version("flash-attn-4")


def _sdpa(backend_name: str) -> Attention:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    backend = getattr(SDPBackend, backend_name)

    def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        grouped = q.shape[2] != k.shape[2]
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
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
    "fa4": Contender("FlashAttention-4", _load_fa4, caches_on_disk=True),
    "cudnn": Contender("cuDNN", _load_cudnn, caches_on_disk=False),
    "fa2": Contender("FlashAttention-2", _load_fa2, caches_on_disk=False),
}
