"""The causal conv over a sharded sequence. Each chunk starts from the tokens just before it."""

from __future__ import annotations

from typing import Literal, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional

from fa_core.backend import collectives
from fa_core.backend.agreement import agreed
from fa_core.backend.sharding import named
from fa_linear.conv import api, ops
from fa_linear.conv.call import ConvCall
from fa_linear.distributed.local_chunks import LocalChunk, LocalChunks, delayed, joined, only


@overload
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: ProcessGroup | None = None,
    layout: str = "contiguous",
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_final_state: Literal[False] = False,
) -> Tensor: ...


@overload
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: ProcessGroup | None = None,
    layout: str = "contiguous",
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_final_state: Literal[True],
) -> tuple[Tensor, Tensor]: ...


@overload
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: ProcessGroup | None = None,
    layout: str = "contiguous",
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: ProcessGroup | None = None,
    layout: str = "contiguous",
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`fa_linear.causal_conv1d` over a sharded sequence. Every rank of the group must call it.

    x and the output are this rank's shards, with the same shape on all ranks. The other tensors
    are the same on every rank, and the gradient of each is the sum of the ranks'.

    Args:
        group: The ranks that share the sequence; by default all.
        layout: `"contiguous"` or `"zigzag"`, as in `fa_core.distributed.shard`.
        cu_seqlens: Boundaries in the whole sequence.
        return_final_state: Also returns the final states, on every rank.
    """
    ranks = collectives.resolve(group)
    (x,) = agreed(
        ranks,
        "causal_conv1d",
        {"x": x},
        weight=weight,
        bias=bias,
        layout=layout,
        activation=activation,
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        return_final_state=return_final_state,
    )
    call = api.prepare(
        ConvCall(x, weight, bias, initial_state, cu_seqlens, activation), return_final_state
    )
    placed = named(layout, ranks)
    placed.check_shard("x", x.shape[1])
    return _run(call, LocalChunks(placed, x, cu_seqlens), return_final_state)


def _run(
    call: ConvCall, chunks: LocalChunks, return_final_state: bool
) -> Tensor | tuple[Tensor, Tensor]:
    # Tokens cross between chunks as a state, which must not round them.
    dtype = torch.promote_types(call.x.dtype, call.state_dtype)
    initial = call.initial_state
    initial = call.x.new_zeros(call.state_shape) if initial is None else initial.to(dtype)
    length = chunks.own[0].chunk.length
    entering = chunks.carry(
        [_tail(call, local, initial) for local in chunks.own],
        lambda tails, spanned: _scan(tails, spanned, length),
    )

    outs, states = [], []
    for local, before in zip(chunks.own, entering, strict=True):
        state = torch.where(local.entering[:, None, None], before, initial)
        part = call._replace(
            x=local.tokens(call.x), initial_state=state, cu_seqlens=local.cu_seqlens()
        )
        out, state = ops.conv_forward(return_final_state, *part)
        outs.append(out)
        states.append(state)
    if not return_final_state:
        return joined(outs)
    return joined(outs), chunks.final_state(states).to(call.state_dtype)


def _tail(call: ConvCall, local: LocalChunk, initial: Tensor) -> Tensor:
    """The state that would leave the chunk if zeros entered it, from its last tokens alone."""
    skipped = max(local.chunk.length - initial.shape[2], 0)
    x, weight = local.tokens(call.x)[:, skipped:], call.weight.detach()
    _, states = ops.conv_forward(
        True, x, weight, None, local.fresh(initial), local.cu_seqlens(skipped), call.activation
    )
    return local.leaving(states)


def _scan(tails: Tensor, spanned: Tensor, length: int) -> Tensor:
    """The states that leave the chunks. A chunk shorter than a state hands older tokens on."""
    states, history = tails, tails.shape[-1]
    if length < history:
        for _ in range(history - 1):
            older = functional.pad(delayed(states)[..., length:], (0, length))
            states = tails + only(spanned, older)
    return states
