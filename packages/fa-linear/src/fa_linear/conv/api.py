"""`causal_conv1d` and `causal_conv1d_step`."""

from __future__ import annotations

from typing import Any, Literal, overload

from torch import Tensor

from fa_core.backend import in_place
from fa_linear import checks
from fa_linear.conv import ops
from fa_linear.conv.call import ConvCall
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
) -> Tensor:
    """Continue `causal_conv1d` by one token for each row, for inference.

    Args:
        x: `(batch, dim)` or `(batch, 1, dim)`.
        state: `(pool, dim, length)` with `length >= width - 1`, oldest first, in any layout. Its
            dtype may differ from x's. It is updated in place: the oldest token leaves and x enters.
        weight: `(dim, width)`.
        bias: `(dim,)`.
        activation: None, or "silu" (also called "swish").
        state_indices: `(batch,)`, each row's place in the pool; by default row `i` has place `i`.
            A row whose index is -1, or otherwise outside the pool, touches no state and has
            output 0. No two rows may name the same place.

    Returns:
        The output, with the shape and dtype of x.
    """
    checks.check_float("x", x)
    if not (x.ndim == 2 or (x.ndim == 3 and x.shape[1] == 1)):
        raise ValueError(f"x must have shape (batch, dim) or (batch, 1, dim), got {tuple(x.shape)}")
    _check_filter(x, weight, bias)
    checks.check_float("state", state, x.device)
    checks.check_rank("state", state, "pool", "dim", "length")
    dim, width = weight.shape
    if state.shape[1] != dim or state.shape[2] < width - 1:
        raise ValueError(
            f"state must have shape (pool, {dim}, at least {width - 1}), got {tuple(state.shape)}"
        )
    pool.check_pool(state, state_indices, x.shape[0])
    in_place.refuse_gradients(
        "causal_conv1d_step",
        "causal_conv1d with initial_state",
        x=x,
        state=state,
        weight=weight,
        bias=bias,
    )
    (token,) = checks.autocast(x if x.ndim == 2 else x.squeeze(1))
    tensors = (token, state, weight, bias, state_indices)
    out: Tensor = in_place.run(ops.conv_step, *tensors, _activation(activation))
    return out if x.ndim == 2 else out.unsqueeze(1)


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
