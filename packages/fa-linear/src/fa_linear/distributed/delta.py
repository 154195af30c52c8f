"""The gated delta rule over a sharded sequence.

A chunk's results are affine in the state `S` that enters it: its output is `out + readers @ S`, and
its last state is `state + transition @ S`. One pass from a state of zeros gives `out` and `state`.
Another, from the identity and with values of zero, gives `readers` and `transition`. Neither needs
`S`, so all ranks run both at once.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fa_core.backend import collectives
from fa_core.backend.agreement import agreed
from fa_core.backend.sharding import named
from fa_linear import checks
from fa_linear.delta import api, autograd
from fa_linear.delta.ops import DeltaInputs
from fa_linear.distributed.local_chunks import LocalChunk, LocalChunks, delayed, joined, only


@overload
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    group: ProcessGroup | None = None,
    layout: str = "contiguous",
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
    group: ProcessGroup | None = None,
    layout: str = "contiguous",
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
    group: ProcessGroup | None = None,
    layout: str = "contiguous",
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
    group: ProcessGroup | None = None,
    layout: str = "contiguous",
    scale: float | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`fa_linear.gated_delta_rule` over a sharded sequence. Every rank of the group must call it.

    q, k, v, g, beta and the output are this rank's shards, with the same shapes on all ranks.

    Args:
        group: The ranks that share the sequence; by default all.
        layout: `"contiguous"` or `"zigzag"`, as in `fa_core.distributed.shard`.
        cu_seqlens: Boundaries in the whole sequence, the same on every rank.
        initial_state: The same on every rank. Its gradient is the sum of the ranks'.
        return_final_state: Also returns the final states, on every rank.
    """
    ranks = collectives.resolve(group)
    q, k, v, g, beta = agreed(
        ranks,
        "gated_delta_rule",
        {"q": q, "k": k, "v": v, "g": g, "beta": beta},
        layout=layout,
        scale=scale,
        normalize_qk=normalize_qk,
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        return_final_state=return_final_state,
    )
    inputs = api.prepare(
        DeltaInputs(
            q, k, v, g, beta, cu_seqlens, initial_state, scale, normalize_qk, return_final_state
        )
    )
    placed = named(layout, ranks)
    placed.check_shard("q", q.shape[1])
    return _run(inputs, LocalChunks(placed, q, cu_seqlens))


def _run(inputs: DeltaInputs, chunks: LocalChunks) -> Tensor | tuple[Tensor, Tensor]:
    passes = [_run_passes(inputs, local) for local in chunks.own]
    entering = chunks.carry([x.summary() for x in passes], _scan)
    out = joined([x.output(state) for x, state in zip(passes, entering, strict=True)])
    if not inputs.return_final_state:
        return out
    states = [x.last_states(state) for x, state in zip(passes, entering, strict=True)]
    return out, chunks.final_state(states)


class _LocalDeltaPasses(NamedTuple):
    local: LocalChunk
    out: Tensor
    states: Tensor  # one for each sequence
    readers: Tensor  # (batch, tokens, v_heads, dk)
    transition: Tensor  # (batch, v_heads, dk, dk), of the sequence that enters

    def summary(self) -> Tensor:
        return torch.cat([self.transition, self.local.leaving(self.states)], -1)

    def output(self, entering: Tensor) -> Tensor:
        # The kernels too round the state to the inputs' dtype before they multiply by it.
        from_state = torch.einsum("bthk,bhkv->bthv", self.readers, entering.to(self.out.dtype))
        if self.local.packed:
            row = torch.arange(self.out.shape[1], device=self.out.device)
            continues = row < _entering_length(self.local)
            from_state = torch.where(continues[:, None, None], from_state, 0)
        return self.out + from_state

    def last_states(self, entering: Tensor) -> Tensor:
        kept = (self.transition.double() @ entering.double()).to(self.states.dtype)
        return self.states + only(self.local.entering, kept)


def _run_passes(inputs: DeltaInputs, local: LocalChunk) -> _LocalDeltaPasses:
    q, k, v, g, beta = [local.tokens(x) for x in inputs[:5]]
    options = (inputs.scale, inputs.normalize_qk, True)
    fresh = local.fresh(inputs.initial_state)
    from_fresh = DeltaInputs(q, k, v, g, beta, local.cu_seqlens(), fresh, *options)
    out, states = autograd.run(from_fresh)[:2]

    batch, tokens, v_heads, _ = v.shape
    dk = q.shape[3]
    zeros = v.new_zeros(dk).expand(batch, tokens, v_heads, dk)
    identity = torch.eye(dk, dtype=checks.state_dtype(q.dtype), device=q.device)
    first = torch.arange(2, device=q.device) * _entering_length(local) if local.packed else None
    readers, transition = autograd.run(
        DeltaInputs(q, k, zeros, g, beta, first, identity.expand(batch, v_heads, dk, dk), *options)
    )[:2]
    return _LocalDeltaPasses(local, out, states, readers, transition)


def _entering_length(local: LocalChunk) -> Tensor:
    """How many of the chunk's tokens belong to a sequence that began before it."""
    return only(local.entering, local.bounds[1:]).sum().clamp(max=local.chunk.length)


def _scan(summaries: Tensor, spanned: Tensor) -> Tensor:
    """Compose the chunks' maps, doubling their reach each round.

    The products are small. They are in float64, which neither autocast nor TF32 rounds.
    """
    count, _, dk, _ = summaries.shape
    transitions, states = summaries[..., :dk].double(), summaries[..., dk:].double()
    distance = 1
    while distance < count:
        transitions = only(spanned, transitions)
        states = states + only(spanned, transitions @ delayed(states, distance))
        if 2 * distance < count:
            transitions = transitions @ delayed(transitions, distance)
            spanned = spanned & delayed(spanned, distance)
        distance *= 2
    return states.to(summaries.dtype)
