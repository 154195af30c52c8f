"""vLLM's `causal_conv1d_update`, whose arguments and state differ from those of its namesake."""

from __future__ import annotations

import torch
from torch import Tensor

from fa_linear import checks
from fa_linear.compat.unsupported import refuse
from fa_linear.conv.api import causal_conv1d_step

__all__ = ["causal_conv1d_update"]


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = None,
    block_idx_last_scheduled_token: Tensor | None = None,
    initial_state_idx: Tensor | None = None,
    validate_data: bool = False,
    *,
    pad_slot_id: int | None = None,
) -> Tensor:
    """Decode `x` and advance `conv_state`, `(pool, dim, length)`, in place.

    `x` is `(batch, dim)`, `(batch, dim, seq)` or, with `query_start_loc`, `(tokens, dim)`. The
    state is filled from its start, however long it is.
    """
    refuse(
        "causal_conv1d_update",
        block_idx_last_scheduled_token=block_idx_last_scheduled_token,
        initial_state_idx=initial_state_idx,
    )
    checks.check_float("x", x)
    checks.check_float("conv_state", conv_state)
    checks.check_float("weight", weight)
    if isinstance(activation, bool):
        activation = "silu" if activation else None
    if conv_state_indices is not None:
        checks.check_indices("conv_state_indices", conv_state_indices, x.device)
        for padding in (null_block_id, pad_slot_id):
            if padding is not None and padding >= 0:
                slots = checks.as_int32(conv_state_indices)
                conv_state_indices = slots.masked_fill(slots == padding, -1)
    if num_accepted_tokens is None:
        conv_state = conv_state[..., : weight.shape[-1] - 1]

    is_packed = query_start_loc is not None
    if is_packed:
        checks.check_rank("x", x, "tokens", "dim")
    out = causal_conv1d_step(
        *(x[None] if is_packed else x.mT if x.ndim == 3 else x, conv_state, weight, bias),
        activation=activation,
        state_indices=conv_state_indices,
        cu_seqlens=query_start_loc,
        accepted=num_accepted_tokens,
    )
    return out[0] if is_packed else out.mT if x.ndim == 3 else out
