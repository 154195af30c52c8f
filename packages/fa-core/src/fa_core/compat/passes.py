"""The forward and the backward as separate calls, for callers with an autograd of their own."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fa_core.api import checks
from fa_core.api.options import make_call
from fa_core.backend import Call, is_modified, lse_dtype
from fa_core.compat.options import Options
from fa_core.distributed import blocks
from fa_core.ops.attention import attention, draw_seed


def forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Return `out`, `lse` and the state from which `backward` repeats the dropout."""
    call = _checked_call(q, k, v, options)
    if call.dropout_p == 0:
        return *attention.run(call), no_rng_state(q)
    seed = draw_seed(q.device)
    return *attention.run(call._replace(dropout_seed=seed)), seed.long()


def no_rng_state(q: Tensor) -> Tensor:
    return q.new_zeros(2, dtype=torch.int64)


@torch.no_grad()
def backward(
    dout: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    lse: Tensor,
    gradients: tuple[Tensor | None, Tensor | None, Tensor | None],
    options: Options,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Write dq, dk and dv. In a ring, `out` and `lse` cover more keys than the call has.

    Returns an empty tensor in the place of FlashAttention's scratch.
    """
    call = _checked_call(*inputs, options)
    _check_shapes(call, dout, out, lse, gradients)
    if call.dropout_p > 0:
        if rng_state is None or rng_state.shape != (2,):
            raise ValueError("with dropout_p, rng_state must be the one that the forward returned")
        call = call._replace(dropout_seed=rng_state.to(call.q.device, torch.int32))
    dtype = call.q.dtype
    lse = lse.to(lse_dtype(dtype)).masked_fill(lse == math.inf, -math.inf).contiguous()
    results = blocks.Outputs(out.to(dtype).contiguous(), lse, dout.to(dtype), None)
    if blocks.runs_reference(call):
        call, results = blocks.for_reference(call, results)
    elif is_modified(call):  # these kernels too normalise over the call's own keys
        results = blocks.own_outputs(call, results)
    computed = attention.backward(*results[:2], None, *results[2:], *call)
    for target, gradient in zip(gradients, computed, strict=True):
        if target is not None:
            target.copy_(gradient)
    return lse.new_empty(0)


def _checked_call(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Call:
    call = make_call(q, k, v, **options)
    is_packed = call.cu_seqlens_q is not None or call.cu_seqlens_k is not None
    return checks.checked(call, packed=is_packed)


def _check_shapes(
    call: Call, dout: Tensor, out: Tensor, lse: Tensor, gradients: tuple[Tensor | None, ...]
) -> None:
    *batch, rows, heads, _ = call.q.shape
    of_out = (*batch, rows, heads, call.v.shape[-1])
    names = ("dout", "out", "softmax_lse", "dq", "dk", "dv")
    shapes = (of_out, of_out, (*batch, heads, rows), call.q.shape, call.k.shape, call.v.shape)
    for name, x, shape in zip(names, (dout, out, lse, *gradients), shapes, strict=True):
        if x is not None or name in names[:3]:
            checks.check_tensor_on(call.q.device, name, x)
        if x is not None and x.shape != shape:
            raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(x.shape)}")
