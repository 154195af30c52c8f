"""The step in plain PyTorch, which is what CPU tensors run."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_linear.checks import state_dtype
from fa_linear.delta.call import NORM_EPSILON
from fa_linear.step.call import DeltaStepCall, DeltaStepsCall
from fa_linear.streaming import pool


def step(call: DeltaStepCall) -> Tensor:
    out = call.v.new_zeros(call.v.shape)
    if not out.numel():
        return out
    rows, slots = pool.live_rows(call.state, call.state_indices)
    tokens = (x[rows].to(call.state.dtype) for x in call[:5])
    call.state[slots], result = _advance(call.state[slots], call.normalize_qk, *tokens)
    out[rows] = (call.output_scale * result).to(out.dtype)
    return out


def steps(call: DeltaStepsCall) -> Tensor:
    sequences = pool.PooledSequences.of(call.q, call.state, call.state_indices, call.cu_seqlens)
    dtype = state_dtype(call.q.dtype)
    inputs = [sequences.gathered(x).to(dtype) for x in call[:5]]
    saves = None if call.save_indices is None else sequences.gathered(call.save_indices).long()
    state, results = call.state[sequences.slots].to(dtype), []
    for token, is_token in enumerate(sequences.is_token.unbind(1)):
        after, result = _advance(state, call.normalize_qk, *(x[:, token] for x in inputs))
        state = torch.where(is_token[:, None, None, None], after, state)
        results.append(result)
        if saves is not None:
            slots = saves[:, token]
            pool.write(call.state, slots, state, is_token & pool.is_in_pool(call.state, slots))
    if saves is None:
        pool.write(call.state, sequences.slots, state, sequences.is_token[:, 0])
    return sequences.scattered(call.output_scale * torch.stack(results, 1), call.v)


def _advance(state: Tensor, normalize_qk: bool, *token: Tensor) -> tuple[Tensor, Tensor]:
    """The state after one token of each sequence, and its product with q."""
    q, k, v, g, beta = token
    if normalize_qk:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPSILON) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1).unsqueeze(-1) for x in (q, k))

    # Sums of products, because autocast would round the operands of a matmul.
    state = state * (g if g.ndim == 3 else g[..., None]).exp()[..., None]
    update = beta.unsqueeze(-1) * (v - (state * k).sum(-2))
    state += k * update.unsqueeze(-2)
    return state, (state * q).sum(-2)
