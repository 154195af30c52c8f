"""What fla's recurrent functions do beyond its chunked ones: decoding, also on vLLM's pool."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fa_core.backend.sequences import boundaries
from fa_linear import checks
from fa_linear.compat.unsupported import refuse
from fa_linear.delta.api import gated_delta_rule
from fa_linear.step.api import gated_delta_rule_step


class FlaOptions(NamedTuple):
    scale: float | None
    initial_state: Tensor | None
    output_final_state: bool
    normalize_qk: bool
    v_first: bool
    cu_seqlens: Tensor | None

    def oriented(self, state: Tensor) -> Tensor:
        return state.mT if self.v_first else state


class VllmPool(NamedTuple):
    """vLLM's arguments, with which `initial_state` is a pool that is updated in place."""

    inplace_final_state: bool | None
    ssm_state_indices: Tensor | None
    num_accepted_tokens: Tensor | None


def chunked(tokens: tuple[Tensor, ...], options: FlaOptions) -> tuple[Tensor, Tensor | None]:
    """`tokens` are q, k, v, g and beta."""
    state = options.initial_state
    q, k, v, g, beta = tokens
    result = gated_delta_rule(
        *(q, k, v, g, beta),
        scale=options.scale,
        normalize_qk=bool(options.normalize_qk),
        cu_seqlens=options.cu_seqlens,
        initial_state=None if state is None else options.oriented(state),
        return_final_state=bool(options.output_final_state),
    )
    if not isinstance(result, tuple):
        return result, None
    return result[0], options.oriented(result[1]).contiguous()


def recurrent(
    tokens: tuple[Tensor, ...], options: FlaOptions, pool: VllmPool
) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, beta = tokens
    checks.check_float("q", q)
    checks.check_float("k", k)
    q, k, v = checks.autocast(q, k, v)
    state, is_packed = options.initial_state, options.cu_seqlens is not None
    if pool.inplace_final_state or any(x is not None for x in pool[1:]):
        out = _step_pool((*_in_one_dtype(q, k, v, narrowest=False), g, beta), options, pool)
        return out.to(v.dtype), state
    if v.shape[1] > 1 or state is None or is_packed or torch.is_grad_enabled():
        # The chunked kernels take only 16 bits.
        out, state = chunked((*_in_one_dtype(q, k, v, narrowest=v.is_cuda), g, beta), options)
        return out.to(v.dtype), state
    qkv = _in_one_dtype(q, k, v, narrowest=False)
    state = state.to(checks.state_dtype(qkv[0].dtype), copy=True)
    out = gated_delta_rule_step(
        *(*qkv, g, beta, options.oriented(state)),
        scale=options.scale,
        normalize_qk=bool(options.normalize_qk),
    )
    return out.to(v.dtype), state if options.output_final_state else None


@torch.no_grad()  # vLLM's function has no backward either
def _step_pool(tokens: tuple[Tensor, ...], options: FlaOptions, pool: VllmPool) -> Tensor:
    q, k, v, g, beta = tokens
    in_place, sources, accepted = pool
    if options.initial_state is None:
        raise ValueError("initial_state must be the pool of states to update in place, got None")
    refuse("a call with ssm_state_indices", **{"inplace_final_state=False": in_place is False})
    targets = None
    if sources is not None:
        checks.check_indices("ssm_state_indices", sources, v.device)
        if sources.ndim != 1 or accepted is not None:
            sources, targets = _places(sources, accepted, v, options.cu_seqlens)
    elif accepted is not None:
        raise ValueError("num_accepted_tokens needs ssm_state_indices, got None")
    return gated_delta_rule_step(
        *(q, k, v, g, beta, options.oriented(options.initial_state)),
        scale=options.scale,
        normalize_qk=bool(options.normalize_qk),
        state_indices=sources,
        cu_seqlens=options.cu_seqlens,
        save_indices=targets,
    )


def _places(
    table: Tensor, accepted: Tensor | None, v: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`state_indices` and `save_indices`, from a table with a column for each token of a step."""
    batch, seq = v.shape[:2]
    sequences = checks.check_cu_seqlens(cu_seqlens, batch, v.device)
    table = checks.as_int32(table[:, None] if table.ndim == 1 else table)
    least = seq if cu_seqlens is None and seq > 1 else 1
    if table.ndim != 2 or table.shape[0] != sequences or table.shape[1] < least:
        raise ValueError(
            f"ssm_state_indices must have shape ({sequences}, at least {least}), "
            f"got {tuple(table.shape)}"
        )
    columns, sources = table.shape[1], table[:, 0]
    if accepted is not None:
        checks.check_indices("num_accepted_tokens", accepted, v.device)
        checks.check_shape("num_accepted_tokens", accepted, (sequences,), "(sequences,)")
        column = accepted.long() - 1
        inside = column.clamp(0, columns - 1)
        sources = torch.where(column == inside, table.gather(1, inside[:, None])[:, 0], -1)
    if cu_seqlens is None:
        return sources, table[:, :seq]
    if sequences == 0:
        return sources, table.new_full((1, seq), -1)
    # Rows outside all sequences get some entry, which the step never reads.
    bounds, row = boundaries(cu_seqlens, seq), torch.arange(seq, device=v.device)
    sequence = torch.searchsorted(bounds[1:], row, right=True).clamp(max=sequences - 1)
    column = row - bounds[sequence]
    targets = table[sequence, column.clamp(0, columns - 1)]
    return sources, torch.where(column < columns, targets, -1)[None]


def _in_one_dtype(
    q: Tensor, k: Tensor, v: Tensor, *, narrowest: bool
) -> tuple[Tensor, Tensor, Tensor]:
    if q.dtype == k.dtype == v.dtype:
        return q, k, v
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    if narrowest:
        for x in (v, k, q):
            dtype = x.dtype if x.element_size() < dtype.itemsize else dtype
    return q.to(dtype), k.to(dtype), v.to(dtype)
