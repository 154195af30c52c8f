"""`gated_delta_rule_step`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fa_core.backend import in_place
from fa_linear import checks, eager
from fa_linear.step import launch, ops
from fa_linear.streaming import pool

_NARROW_POOLS = (torch.bfloat16, torch.float16)


def gated_delta_rule_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    save_indices: Tensor | None = None,
) -> Tensor:
    """Continue `gated_delta_rule` by a few tokens for each sequence, for inference.

    In fp32: `S ← exp(g)·S`, `S ← S + k·(beta·(v - Sᵀk))ᵀ`, `out = scale·Sᵀq`. For one token each,
    the inputs may all lack the sequence axis; the output then lacks it too.

    Args:
        q: `(batch, seq, heads, dk)`; on a GPU bf16, fp16 or fp32, with dk and dv at most 256.
        k: The shape and dtype of q.
        v: `(batch, seq, v_heads, dv)` in q's dtype. Value head `h` reads head
            `h // (v_heads // heads)`.
        g: `(batch, seq, v_heads)`, the log of the decay, of any float dtype. With a last axis of
            `dk`, each row of the state has its own decay.
        beta: `(batch, seq, v_heads)`, of any float dtype.
        state: `(pool, v_heads, dk, dv)` in fp32, bf16 or fp16; beside fp64 inputs, fp64 takes the
            place of fp32. It is read once and updated in place, in any layout, and fastest if its
            rows are contiguous and aligned to 16 bytes.
        scale: By default `dk ** -0.5`.
        normalize_qk: Divide q and k by `sqrt(sum(x ** 2) + 1e-6)` first.
        state_indices: `(sequences,)`, each sequence's place in the pool; by default sequence `i`
            has place `i`. One whose index is -1, or otherwise outside the pool, touches no state
            and has output 0. No sequence may write to a place that another uses.
        cu_seqlens: `(sequences + 1,)`, the boundaries of sequences packed into a batch of 1. Rows
            outside all sequences give 0.
        save_indices: `(batch, seq)`. The state after each token goes to this place of the pool,
            and none goes back to `state_indices`. -1, or any place outside the pool, saves nothing.

    Returns:
        The output, with the shape and dtype of v.
    """
    indices = (state_indices, cu_seqlens, save_indices)
    repeat = eager.prepared(_prepare, q, k, v, g, beta, state, *indices)
    if repeat is None:
        q, k, v = eager.checked(_check_tensors, q, k, v, g, beta, state, *indices)
    checks.check_flag("normalize_qk", normalize_qk)
    scale = None if scale is None else checks.finite_float("scale", scale)
    if repeat is not None:
        return repeat(q, k, v, g, beta, state, state_indices, scale, normalize_qk)
    in_place.refuse_gradients(
        "gated_delta_rule_step",
        "gated_delta_rule with initial_state",
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        state=state,
    )

    tokens, has_seq = [q, k, v, g, beta], q.ndim == 4
    if _is_one_plain_token(q, g, state, cu_seqlens, save_indices):
        tokens = [x.squeeze(1) for x in tokens] if has_seq else tokens
        out = eager.run_step(
            ops.delta_step, ops.run_step, (*tokens, state, state_indices), scale, normalize_qk
        )
        return out.unsqueeze(1) if has_seq else out
    if not has_seq:
        tokens = [x.unsqueeze(1) for x in tokens]
        save_indices = None if save_indices is None else save_indices.unsqueeze(1)
    tensors = (*tokens, state, state_indices, cu_seqlens, save_indices)
    out = eager.run_step(ops.delta_steps, ops.run_steps, tensors, scale, normalize_qk)
    return out if has_seq else out.squeeze(1)


def _is_one_plain_token(
    q: Tensor, g: Tensor, state: Tensor, cu_seqlens: Tensor | None, save_indices: Tensor | None
) -> bool:
    is_plain = cu_seqlens is None and save_indices is None and g.ndim < q.ndim
    return is_plain and state.dtype not in _NARROW_POOLS and (q.ndim == 3 or q.shape[1] == 1)


def _prepare(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, *indices: Tensor | None
) -> Callable[..., Tensor] | None:
    """A function that takes the arguments of `ops.delta_step`, with the sequence axis if any."""
    _check_tensors(q, k, v, g, beta, state, *indices)
    if q.is_cpu or not _is_one_plain_token(q, g, state, *indices[1:]):
        return None
    in_place.check_writable("state", state)
    tokens = (q, k, v, g, beta)
    if q.ndim == 3:
        return launch.prepare_step(*tokens, state, indices[0])
    step = launch.prepare_step(*(x.squeeze(1) for x in tokens), state, indices[0])
    if step is None:
        return None

    def step_with_axis(*arguments: Any) -> Tensor:
        return step(*[x.squeeze(1) for x in arguments[:5]], *arguments[5:]).unsqueeze(1)

    return step_with_axis


def _check_tensors(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, *indices: Tensor | None
) -> tuple[Tensor, ...]:
    state_indices, cu_seqlens, save_indices = indices
    checks.check_tensor("q", q)
    has_seq = q.ndim == 4 or cu_seqlens is not None
    leading = ("batch", "seq") if has_seq else ("batch",)
    q, k, v = checks.check_delta_inputs(q, k, v, g, beta, *leading)
    _check_state(state, q, v)
    pool.check_pool(state, state_indices, checks.check_cu_seqlens(cu_seqlens, q.shape[0], q.device))
    if save_indices is not None:
        checks.check_indices("save_indices", save_indices, q.device)
        axes = "(batch, seq)" if has_seq else "(batch,)"
        checks.check_shape("save_indices", save_indices, tuple(q.shape[:-2]), axes)
    return q, k, v


def _check_state(state: Tensor, q: Tensor, v: Tensor) -> None:
    checks.check_float("state", state, q.device)
    dtype = checks.state_dtype(q.dtype)
    if state.dtype != dtype and state.dtype not in _NARROW_POOLS:
        raise TypeError(
            f"state must have dtype {dtype}, torch.bfloat16 or torch.float16, got {state.dtype}"
        )
    checks.check_rank("state", state, "pool", "v_heads", "dk", "dv")
    shape = (state.shape[0], v.shape[-2], q.shape[-1], v.shape[-1])
    checks.check_shape("state", state, shape, "(pool, v_heads, dk, dv)")
