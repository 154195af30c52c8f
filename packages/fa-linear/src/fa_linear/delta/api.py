"""The public function of the gated delta rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, overload

from torch import Tensor

from fa_linear import checks, eager
from fa_linear.delta import autograd, ops
from fa_linear.delta.ops import DeltaInputs


@overload
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_final_state: Literal[False] = False,
) -> Tensor: ...


@overload
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_final_state: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@overload
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The gated delta rule. Each value head has a state `S`, `(dk, dv)`, and each token does:

        S = exp(g) * S
        S = S + outer(k, beta * (v - k @ S))
        out = scale * q @ S

    Args:
        q: `(batch, seq, heads, dk)`.
        k: `(batch, seq, heads, dk)`.
        v: `(batch, seq, v_heads, dv)`. Value head `h` uses head `h // (v_heads // heads)` of q, k.
        g: `(batch, seq, v_heads)`, the log of the decay, in any float dtype. With a last axis of
            `dk`, each row of the state has its own decay (Kimi Delta Attention).
        beta: `(batch, seq, v_heads)`, the strength of the write, in any float dtype.
        scale: The factor on the output; `dk ** -0.5` by default.
        normalize_qk: Divides each q and k by `sqrt(sum(x ** 2) + 1e-6)` first.
        cu_seqlens: Integer `(sequences + 1,)`, the boundaries of sequences packed into a batch
            of 1. Rows outside all sequences give 0.
        initial_state: `(sequences, v_heads, dk, dv)`; zeros by default. It is not modified.
        return_final_state: Also returns the state after each sequence's last token, in fp32.

    Returns:
        `out`, which has v's shape, or `(out, final_state)`.
    """
    tensors = (q, k, v, g, beta, cu_seqlens, initial_state)
    repeat = eager.prepared(_prepare_inference, *tensors)
    if repeat is None:
        inputs = DeltaInputs(*tensors, scale, normalize_qk, return_final_state)
        results = autograd.run(prepare(inputs))
    else:
        results = repeat(*tensors, *_checked_options(scale, normalize_qk, return_final_state))
    return (results[0], results[1]) if return_final_state else results[0]


def prepare(inputs: DeltaInputs) -> DeltaInputs:
    """Check a user's arguments, and apply autocast."""
    q, k, v, g, beta, cu_seqlens, initial_state, scale, normalize_qk, return_final_state = inputs
    q, k, v = eager.checked(_check_tensors, q, k, v, g, beta, cu_seqlens, initial_state)
    options = _checked_options(scale, normalize_qk, return_final_state)
    return DeltaInputs(q, k, v, g, beta, cu_seqlens, initial_state, *options)


def _prepare_inference(*tensors: Any) -> Callable[..., Any] | None:
    _check_tensors(*tensors)
    return ops.prepare_forward(DeltaInputs._make((*tensors, None, False, False)))


def _checked_options(
    scale: float | None, normalize_qk: bool, return_final_state: bool
) -> tuple[float | None, bool, bool]:
    checks.check_flag("normalize_qk", normalize_qk)
    checks.check_flag("return_final_state", return_final_state)
    scale = None if scale is None else checks.finite_float("scale", scale)
    return scale, normalize_qk, return_final_state


def _check_tensors(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *optional: Tensor | None
) -> tuple[Tensor, ...]:
    cu_seqlens, initial_state = optional
    q, k, v = checks.check_delta_inputs(q, k, v, g, beta, "batch", "seq")
    sequences = checks.check_cu_seqlens(cu_seqlens, q.shape[0], q.device)
    if initial_state is not None:
        checks.check_float("initial_state", initial_state, q.device)
        shape = (sequences, v.shape[2], q.shape[3], v.shape[3])
        checks.check_shape("initial_state", initial_state, shape, "(sequences, v_heads, dk, dv)")
    return q, k, v
