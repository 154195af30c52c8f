"""Which SDPA calls are ours. A faulty one is not, so that PyTorch raises its own error."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend

from fa_core import dispatch
from fa_core.backend import Problem
from fa_core.integrations.sdpa.arguments import SdpaArguments

# The last two stand for plain tensors in a trace. Other subclasses know only PyTorch's ops.
_PLAIN = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MAX_HEAD_DIM = 256  # above it, ours have been timed only on Hopper and on long sequences
_FLASH, _MATH = SDPBackend.FLASH_ATTENTION.value, SDPBackend.MATH.value


def accepts(call: SdpaArguments) -> bool:
    return (
        _is_flash_wanted()
        and forward_ad._current_level < 0  # PyTorch's math kernel has a forward mode
        and _tensors_fit(call)
        and _options_fit(call)
        and _shapes_fit(call)
        and _has_backend(call)
    )


def _is_flash_wanted() -> bool:
    """To `sdpa_kernel`, we are the flash kernel."""
    if not torch.backends.cuda.flash_sdp_enabled():
        return False
    order = torch._C._get_sdp_priority_order()
    return order.index(_FLASH) < order.index(_MATH) or not torch.backends.cuda.math_sdp_enabled()


def _tensors_fit(call: SdpaArguments) -> bool:
    q, k, v, mask = call[:4]
    device, dtype = q.device, q.dtype
    for x in (q, k, v) if mask is None else (q, k, v, mask):
        if type(x) not in _PLAIN or x.is_nested or x.layout != torch.strided or x.device != device:
            return False
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, dtype):
        return False
    return dtype in _DTYPES and dtype == k.dtype == v.dtype


def _options_fit(call: SdpaArguments) -> bool:
    if call.is_causal and call.attn_mask is not None:  # an error, in some of PyTorch's kernels
        return False
    return 0 <= call.dropout_p < 1 and (call.scale is None or math.isfinite(call.scale))


def _shapes_fit(call: SdpaArguments) -> bool:
    q, k, v = call.query.shape, call.key.shape, call.value.shape
    if not len(q) == len(k) == len(v) >= 3 or 0 in (*q, *k, *v):
        return False
    if q[-1] != k[-1] or k[-3:-1] != v[-3:-1] or q[-1] > _MAX_HEAD_DIM or v[-1] > _MAX_HEAD_DIM:
        return False
    if not (q[-3] == k[-3] or k[-3] == 1 or (call.enable_gqa and q[-3] % k[-3] == 0)):
        return False
    batch, mask = call.batch_shape(), call.attn_mask
    if not (_broadcasts(k[:-3], batch) and _broadcasts(v[:-3], batch)):
        return False
    return mask is None or (mask.ndim >= 2 and _broadcasts(mask.shape, (*batch, *q[-3:-1], k[-2])))


def _broadcasts(shape: Sequence[int], full: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size == whole or size == 1 for size, whole in pairs)


def _has_backend(call: SdpaArguments) -> bool:
    q, k, v, mask = call[:4]
    trains = torch.is_grad_enabled()
    bias_grad = trains and mask is not None and mask.requires_grad
    has_more_queries = call.is_causal and bool(q.shape[-2] > k.shape[-2])
    return is_served(
        q.device,
        q.dtype,
        int(q.shape[-1]),
        int(v.shape[-1]),
        None if mask is None else mask.dtype,
        backward=bias_grad or (trains and (q.requires_grad or k.requires_grad or v.requires_grad)),
        bias_grad=bias_grad,
        window=call.is_causal and not has_more_queries,
        key_range=has_more_queries,
        dropout=call.dropout_p > 0,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )


@functools.cache
def is_served(device: torch.device, *dtypes_and_dims: Any, **features: Any) -> bool:
    return dispatch.is_served(Problem.of(*dtypes_and_dims, **features), device)
