"""`gated_delta_rule_step`."""

from __future__ import annotations

from torch import Tensor

from fa_core.backend import in_place
from fa_linear import checks
from fa_linear.step import ops
from fa_linear.streaming import pool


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
) -> Tensor:
    """Continue `gated_delta_rule` by one token for each row, for inference.

    In fp32: `S ← exp(g)·S`, `S ← S + k·(beta·(v - Sᵀk))ᵀ`, `out = scale·Sᵀq`. The five inputs may
    all have a sequence axis of length 1 after the batch; the output then has it too.

    Args:
        q: `(batch, heads, dk)`; on a GPU bf16, fp16 or fp32, with dk and dv at most 256.
        k: The shape and dtype of q.
        v: `(batch, v_heads, dv)` in q's dtype. Value head `h` reads head `h // (v_heads // heads)`.
        g: `(batch, v_heads)`, the log of the decay, of any float dtype.
        beta: `(batch, v_heads)`, of any float dtype.
        state: fp32 `(pool, v_heads, dk, dv)`, or fp64 beside fp64 inputs. It is updated in place,
            in any layout, and fastest if its rows are contiguous and aligned to 16 bytes.
        scale: By default `dk ** -0.5`.
        normalize_qk: Divide q and k by `sqrt(sum(x ** 2) + 1e-6)` first.
        state_indices: `(batch,)`, each row's place in the pool; by default row `i` has place `i`.
            A row whose index is -1, or otherwise outside the pool, touches no state and has
            output 0. No two rows may name the same place.

    Returns:
        The output, with the shape and dtype of v.
    """
    checks.check_tensor("q", q)
    has_seq = q.ndim == 4
    leading = ("batch", "seq") if has_seq else ("batch",)
    q, k, v = checks.check_delta_inputs(q, k, v, g, beta, *leading)
    if has_seq:
        if q.shape[1] != 1:
            raise ValueError(f"q must have one token for each row, got shape {tuple(q.shape)}")
        q, k, v, g, beta = (x.squeeze(1) for x in (q, k, v, g, beta))
    _check_state(state, q, v)
    pool.check_pool(state, state_indices, q.shape[0])
    checks.check_flag("normalize_qk", normalize_qk)
    scale = None if scale is None else checks.finite_float("scale", scale)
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
    tensors = (q, k, v, g, beta, state, state_indices)
    out: Tensor = in_place.run(ops.delta_step, *tensors, scale, normalize_qk)
    return out.unsqueeze(1) if has_seq else out


def _check_state(state: Tensor, q: Tensor, v: Tensor) -> None:
    checks.check_float("state", state, q.device)
    dtype = checks.state_dtype(q.dtype)
    if state.dtype != dtype:
        raise TypeError(f"state must have dtype {dtype}, got {state.dtype}")
    checks.check_rank("state", state, "pool", "v_heads", "dk", "dv")
    shape = (state.shape[0], v.shape[1], q.shape[2], v.shape[2])
    checks.check_shape("state", state, shape, "(pool, v_heads, dk, dv)")
