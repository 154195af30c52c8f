"""`causal_conv1d` and `causal_conv1d_step`."""

from __future__ import annotations

from typing import Any, Literal, overload

from torch import Tensor

from fa_core.backend import in_place
from fa_linear import checks, eager
from fa_linear.conv import ops
from fa_linear.conv.call import ConvCall, ConvStepsCall
from fa_linear.streaming import pool


@overload
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    activation: str | None = ...,
    cu_seqlens: Tensor | None = ...,
    initial_state: Tensor | None = ...,
    return_final_state: Literal[False] = ...,
) -> Tensor: ...


@overload
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    activation: str | None = ...,
    cu_seqlens: Tensor | None = ...,
    initial_state: Tensor | None = ...,
    return_final_state: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@overload
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = ...,
    *,
    activation: str | None = ...,
    cu_seqlens: Tensor | None = ...,
    initial_state: Tensor | None = ...,
    return_final_state: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Convolve each channel with its own short filter, over the current and earlier tokens.

    `out[t] = activation(bias + sum(weight[:, j] * x[t - width + 1 + j] for j in range(width)))`,
    computed in fp32 and rounded once. Gradients reach x, weight, bias and the initial state, also
    through the final state, and repeat bit for bit.

    Args:
        x: `(batch, seq, dim)`; on a GPU bf16, fp16 or fp32. Autocast casts it, and nothing else.
        weight: `(dim, width)`, of any float dtype. The width is at most 8 on a GPU.
        bias: `(dim,)`, of any float dtype.
        activation: None, or "silu" (also called "swish").
        cu_seqlens: `(sequences + 1,)` boundaries of sequences packed into a batch of 1. Rows
            outside every sequence have output and gradient 0.
        initial_state: `(sequences, dim, width - 1)`, the tokens before each sequence, oldest
            first. Zeros by default.
        return_final_state: Also return the last `width - 1` tokens of each sequence, in the shape
            and dtype of `initial_state`, or in x's dtype without one.

    Returns:
        The output, with the shape and dtype of x, or `(output, final_state)`.
    """
    call = prepare(
        ConvCall(x, weight, bias, initial_state, cu_seqlens, activation), return_final_state
    )
    out, final_state = ops.conv_forward(return_final_state, *call)
    return (out, final_state) if return_final_state else out


def prepare(call: ConvCall, return_final_state: bool) -> ConvCall:
    """Check a user's arguments, and apply autocast."""
    x, weight, bias, initial_state, cu_seqlens, activation = call
    checks.check_float("x", x)
    checks.check_rank("x", x, "batch", "seq", "dim")
    (x,) = checks.autocast(x)
    _check_filter(x, weight, bias)
    checks.check_flag("return_final_state", return_final_state)
    sequences = checks.check_cu_seqlens(cu_seqlens, x.shape[0], x.device)
    if initial_state is not None:
        checks.check_float("initial_state", initial_state, x.device)
        shape = (sequences, x.shape[2], weight.shape[1] - 1)
        checks.check_shape("initial_state", initial_state, shape, "(sequences, dim, width - 1)")
    return ConvCall(x, weight, bias, initial_state, cu_seqlens, _activation(activation))


def causal_conv1d_step(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    accepted: Tensor | None = None,
) -> Tensor:
    """Continue `causal_conv1d` by a few tokens for each sequence, for inference.

    Args:
        x: `(batch, seq, dim)`, or `(batch, dim)` for one token each.
        state: `(pool, dim, length)` with `length >= width - 1`, oldest first, in any layout. Its
            dtype may differ from x's. It is updated in place: the oldest tokens leave and x enters.
        weight: `(dim, width)`.
        bias: `(dim,)`.
        activation: None, or "silu" (also called "swish").
        state_indices: `(sequences,)`, each sequence's place in the pool; by default sequence `i`
            has place `i`. One whose index is -1, or otherwise outside the pool, touches no state
            and has output 0. No two sequences may name the same place.
        cu_seqlens: `(sequences + 1,)`, the boundaries of sequences packed into a batch of 1. Rows
            outside all sequences give 0.
        accepted: `(sequences,)`, how many of the last step's tokens count, from 1 on. The state is
            then filled from its start: the tokens before x are the `width - 1` columns from
            `accepted - 1` on, and all but the oldest of them move to the front, followed by x.
            So it needs a length of `width - 2 + seq`. A sequence that does not fit is padding.

    Returns:
        The output, with the shape and dtype of x.
    """
    indices = (state_indices, cu_seqlens, accepted, None)
    return check_and_step(ConvStepsCall(x, state, weight, bias, *indices, activation))


def check_and_step(call: ConvStepsCall) -> Tensor:
    """Check a user's arguments, in which `x` may lack its sequence axis, and run the step."""
    _check_step(call)
    x, state, weight, bias, state_indices, cu_seqlens, accepted, positions, activation = call
    in_place.refuse_gradients(
        "causal_conv1d_step",
        "causal_conv1d with initial_state",
        x=x,
        state=state,
        weight=weight,
        bias=bias,
    )
    (x,), has_seq, activation = checks.autocast(x), x.ndim == 3, _activation(activation)
    is_plain = cu_seqlens is None and accepted is None and positions is None
    if is_plain and (not has_seq or x.shape[1] == 1):
        tensors = (x.squeeze(1) if has_seq else x, state, weight, bias, state_indices)
        out = eager.run_step(ops.conv_step, ops.run_step, tensors, activation)
        return out.unsqueeze(1) if has_seq else out
    out = eager.run_step(
        ops.conv_steps, ops.run_steps, (x if has_seq else x.unsqueeze(1), *call[1:-1]), activation
    )
    return out if has_seq else out.squeeze(1)


def _check_step(call: ConvStepsCall) -> None:
    x, state, weight = call.x, call.state, call.weight
    checks.check_float("x", x)
    if x.ndim != 2 or call.cu_seqlens is not None:
        checks.check_rank("x", x, "batch", "seq", "dim")
    _check_filter(x, weight, call.bias)
    checks.check_float("state", state, x.device)
    checks.check_rank("state", state, "pool", "dim", "length")
    dim, length = weight.shape[0], weight.shape[1] - 1
    if call.accepted is not None and call.cu_seqlens is None and x.ndim == 3 and x.shape[1] > 1:
        length += x.shape[1] - 1
    if state.shape[1] != dim or state.shape[2] < length:
        raise ValueError(
            f"state must have shape (pool, {dim}, at least {length}), got {tuple(state.shape)}"
        )
    sequences = checks.check_cu_seqlens(call.cu_seqlens, x.shape[0], x.device)
    pool.check_pool(state, call.state_indices, sequences)
    if call.accepted is not None:
        pool.check_by_sequence("accepted", call.accepted, sequences, x.device)


def _check_filter(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    dim = x.shape[-1]
    checks.check_float("weight", weight, x.device)
    checks.check_rank("weight", weight, "dim", "width")
    if weight.shape[0] != dim or weight.shape[1] == 0:
        raise ValueError(
            f"weight must have shape (dim, width) = ({dim}, at least 1), got {tuple(weight.shape)}"
        )
    if bias is not None:
        checks.check_float("bias", bias, x.device)
        checks.check_shape("bias", bias, (dim,), "(dim,)")


def _activation(name: Any) -> str | None:
    if name not in (None, "silu", "swish"):
        raise ValueError(f'activation must be None, "silu" or "swish", got {name!r}')
    return None if name is None else "silu"
