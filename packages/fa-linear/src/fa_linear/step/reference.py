"""The step in plain PyTorch, which is what CPU tensors run."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_linear.delta.call import NORM_EPSILON
from fa_linear.step.call import DeltaStepCall
from fa_linear.streaming.pool import live_rows


def step(call: DeltaStepCall) -> Tensor:
    out = call.v.new_zeros(call.v.shape)
    if not out.numel():
        return out
    rows, slots = live_rows(call.state, call.state_indices)
    q, k, v, g, beta = (x[rows].to(call.state.dtype) for x in call[:5])
    if call.normalize_qk:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPSILON) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1).unsqueeze(-1) for x in (q, k))

    # Sums of products, because autocast would round the operands of a matmul.
    state = call.state[slots] * g.exp()[..., None, None]
    update = beta.unsqueeze(-1) * (v - (state * k).sum(-2))
    state += k * update.unsqueeze(-2)
    call.state[slots] = state
    out[rows] = (call.output_scale * (state * q).sum(-2)).to(out.dtype)
    return out
