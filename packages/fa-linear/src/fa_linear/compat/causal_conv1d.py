"""The two functions of the `causal_conv1d` package. Channels come before tokens here."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_core.backend import sequence_starts
from fa_linear import checks
from fa_linear.compat.unsupported import refuse
from fa_linear.conv import api
from fa_linear.conv.call import ConvStepsCall

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Convolve `x`, `(batch, dim, seq)`. Returns the output, or `(output, final_states)`.

    States are `(batch, dim, width - 1)`. `seq_idx`, `(batch, seq)`, changes where a packed
    sequence begins, and is negative at padding, whose output is 0.
    """
    checks.check_float("x", x)
    checks.check_rank("x", x, "batch", "dim", "seq")
    if seq_idx is not None:
        refuse(
            "causal_conv1d_fn with seq_idx",
            initial_states=initial_states,
            return_final_states=bool(return_final_states),
        )
        return _packed(x.mT, weight, bias, seq_idx, activation).mT
    result = api.causal_conv1d(
        *(x.mT, weight, bias),
        activation=activation,
        initial_state=initial_states,
        return_final_state=bool(return_final_states),
    )
    if not isinstance(result, tuple):
        return result.mT
    out, states = result
    if final_states_out is None:
        return out.mT, states
    shape = tuple(states.shape)
    checks.check_shape("final_states_out", final_states_out, shape, "(batch, dim, width - 1)")
    return out.mT, final_states_out.copy_(states)


def _packed(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor, activation: str | None
) -> Tensor:
    checks.check_indices("seq_idx", seq_idx, x.device)
    checks.check_shape("seq_idx", seq_idx, tuple(x.shape[:2]), "(batch, seq)")
    cu_seqlens = sequence_starts.as_cu_seqlens(sequence_starts.of_labels(seq_idx))
    rows = x.flatten(0, 1)[None]
    out = api.causal_conv1d(rows, weight, bias, activation=activation, cu_seqlens=cu_seqlens)
    return out.view(x.shape).masked_fill(seq_idx[..., None] < 0, 0)


@torch.no_grad()  # the original records no gradients either, whatever its inputs require
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Decode `x`, `(batch, dim)` or `(batch, dim, seq)`, and advance `conv_state` in place.

    With `cache_seqlens` the state is circular, and x enters at that column, modulo its length.
    """
    checks.check_float("x", x)
    if cache_seqlens is not None:
        checks.check_indices("cache_seqlens", cache_seqlens, x.device)
        checks.check_shape("cache_seqlens", cache_seqlens, tuple(x.shape[:1]), "(batch,)")
        tensors = (x.mT if x.ndim == 3 else x, conv_state, weight, bias, conv_state_indices)
        out = api.check_and_step(ConvStepsCall(*tensors, None, None, cache_seqlens, activation))
        return out.mT if x.ndim == 3 else out

    def step(token: Tensor) -> Tensor:
        return api.causal_conv1d_step(
            token, conv_state, weight, bias, activation=activation, state_indices=conv_state_indices
        )

    if x.ndim != 3:
        return step(x)
    outputs = [step(token) for token in x.unbind(2)]
    return outputs[0][..., None] if len(outputs) == 1 else torch.stack(outputs, 2)
