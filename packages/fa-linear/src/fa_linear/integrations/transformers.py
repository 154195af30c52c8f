"""The forward of Qwen3.5's and Qwen3-Next's linear-attention layer on fa-linear.

It runs on the stock module's parameters and keeps the stock cache's layout.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus
from transformers.integrations.accelerate import force_accelerate_hooks

import fa_linear
from fa_linear.checks import state_dtype

__all__ = ["gated_delta_net_forward"]

# A log decay whose exponential is 0 even in float64.
_FORGET = -1000.0


class _Projections(NamedTuple):
    qkv: Tensor  # (batch, seq, channels)
    z: Tensor  # (batch, seq, v_heads, dv)
    b: Tensor  # (batch, seq, v_heads)
    a: Tensor


@force_accelerate_hooks("conv1d")  # as in stock, its weight is read without calling it
def gated_delta_net_forward(
    layer: Any,
    hidden_states: Tensor,
    *,
    cache: Any = None,
    padding_mask: Tensor | None = None,
    starts: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """What the layer's own `forward` computes, with packed sequences kept apart.

    Args:
        layer: The `GatedDeltaNet` module of Qwen3.5, Qwen3.5-MoE or Qwen3-Next.
        hidden_states: `(batch, seq, hidden)`.
        cache: The model's cache, which is continued and updated.
        padding_mask: `(batch, seq)`, 0 at padding.
        starts: Boolean `(batch, seq)` or `(1, seq)`, true at each token that begins a packed
            sequence, other than a row's first.
        cu_seqlens: The same boundaries as `starts`, if they are known in this form too. It is
            faster for one row without a cache.
    """
    if cu_seqlens is not None and starts is None and hidden_states.shape[1] > 1:
        raise ValueError("cu_seqlens must come with the starts that it implies")
    if padding_mask is not None:
        hidden_states = hidden_states * padding_mask[..., None].to(hidden_states.dtype)
    batch, seq, _width = hidden_states.shape
    inputs = _project(layer, hidden_states)
    if seq == 1 and _can_step(layer, cache):
        mixed = _step(layer, inputs, cache)
    elif cu_seqlens is not None and batch == 1 and cache is None:
        mixed = _mix_packed(layer, inputs, cu_seqlens)
    else:
        mixed = _mix(layer, inputs, starts, cache)
    return layer.out_proj(_normalize(layer.norm, mixed, inputs.z).flatten(2))


def _normalize(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    if _is_untouched(norm):
        options = {"eps": norm.variance_epsilon, "activation": norm.activation}
        return fa_linear.gated_rms_norm(x, gate, norm.weight, **options)
    return norm(x.flatten(0, -2), gate.flatten(0, -2)).reshape(x.shape)


def _is_untouched(norm: Any) -> bool:
    """Whether nobody would notice that the module is not called: no adapter, hook or patch."""
    if not type(norm).__module__.startswith("transformers.models.") or "forward" in norm.__dict__:
        return False
    everywhere = torch.nn.modules.module
    hooks = (
        *(norm._forward_pre_hooks, everywhere._global_forward_pre_hooks),
        *(norm._forward_hooks, everywhere._global_forward_hooks),
        *(norm._backward_pre_hooks, everywhere._global_backward_pre_hooks),
        *(norm._backward_hooks, everywhere._global_backward_hooks),
    )
    return all(len(kind) == 0 for kind in hooks)


def _project(layer: Any, x: Tensor) -> _Projections:
    if hasattr(layer, "in_proj_qkvz"):  # Qwen3-Next interleaves the projections by head
        *qkv, z, b, a = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(x), layer.in_proj_ba(x)
        )
        return _Projections(torch.cat([part.flatten(2) for part in qkv], -1), z, b, a)
    z = layer.in_proj_z(x).unflatten(-1, (-1, layer.head_v_dim))
    return _Projections(layer.in_proj_qkv(x), z, layer.in_proj_b(x), layer.in_proj_a(x))


def _has_state(layer: Any, cache: Any) -> bool:
    return cache is not None and cache.has_previous_state(layer.layer_idx, state_idx=0)


def _can_step(layer: Any, cache: Any) -> bool:
    """Steps have no gradients, and overwrite the tokens that a recording cache must keep."""
    if torch.is_grad_enabled() or not _has_state(layer, cache):
        return False
    return not cache.layers[layer.layer_idx].record_past


def _step(layer: Any, inputs: _Projections, cache: Any) -> Tensor:
    states = cache.layers[layer.layer_idx]
    if hasattr(cache, "increase_count"):  # later releases count a linear layer's tokens
        cache.increase_count(layer.layer_idx, 0)
    qkv = fa_linear.causal_conv1d_step(
        inputs.qkv, states.conv_states[0], *_filter(layer), activation=layer.activation
    )
    (q, k, v), (g, beta) = _split_heads(layer, qkv), _gates(layer, inputs)
    state = states.recurrent_states[0]
    return fa_linear.gated_delta_rule_step(q, k, v, g, beta, state, normalize_qk=True)


def _mix_packed(layer: Any, inputs: _Projections, cu_seqlens: Tensor) -> Tensor:
    qkv = fa_linear.causal_conv1d(
        inputs.qkv, *_filter(layer), activation=layer.activation, cu_seqlens=cu_seqlens
    )
    (q, k, v), (g, beta) = _split_heads(layer, qkv), _gates(layer, inputs)
    return fa_linear.gated_delta_rule(q, k, v, g, beta, normalize_qk=True, cu_seqlens=cu_seqlens)


def _mix(layer: Any, inputs: _Projections, starts: Tensor | None, cache: Any) -> Tensor:
    """Rows that may continue a cache, and may hold a number of sequences that the host lacks."""
    state = None
    if _has_state(layer, cache):
        state = cache.layers[layer.layer_idx].recurrent_states[0]
        state = state.clone() if torch.is_grad_enabled() else state  # the cache overwrites it
    q, k, v = _split_heads(layer, _convolve(layer, inputs.qkv, starts, cache))
    g, beta = _gates(layer, inputs)
    if starts is not None:
        # `cu_seqlens` would need an entry for each token, and each costs a chunk of memory.
        g = g.masked_fill(starts[..., None], _FORGET)
    if cache is None:
        return fa_linear.gated_delta_rule(q, k, v, g, beta, normalize_qk=True)
    outs, states = [], []
    for piece in _pieces(q.shape[1], layer, cache):
        out, state = fa_linear.gated_delta_rule(
            *(x[:, piece] for x in (q, k, v, g, beta)),
            normalize_qk=True,
            initial_state=state,
            return_final_state=True,
        )
        outs.append(out)
        states.append(state)
    cache.update_recurrent_state(states if len(states) > 1 else state, layer.layer_idx)
    return torch.cat(outs, 1) if len(outs) > 1 else outs[0]


def _pieces(seq: int, layer: Any, cache: Any) -> list[slice]:
    """A cache that may be rolled back wants the state before each of the last few tokens."""
    if not hasattr(cache, "get_recurrent_states_to_keep"):
        return [slice(None)]
    kept = cache.get_recurrent_states_to_keep(layer.layer_idx)
    if kept == 0:
        return [slice(None)]
    first = max(1, seq - kept)
    return [slice(first), *(slice(token, token + 1) for token in range(first, seq))]


def _convolve(layer: Any, x: Tensor, starts: Tensor | None, cache: Any) -> Tensor:
    batch, seq, _ = x.shape
    if cache is not None:  # it puts the tokens that it remembers in front
        width = layer.conv_kernel_size
        x = cache.update_conv_state(x.mT, layer.layer_idx, conv_kernel_size=width).mT
    history, rows, cu_seqlens = x.shape[1] - seq, x, None
    if starts is not None:
        rows = x.flatten(0, 1)[None]
        cu_seqlens = _as_cu_seqlens(pad(starts.expand(batch, -1), (history, 0)))
    out = fa_linear.causal_conv1d(
        rows, *_filter(layer), activation=layer.activation, cu_seqlens=cu_seqlens
    )
    return out.view(x.shape)[:, history:]


def _as_cu_seqlens(starts: Tensor) -> Tensor:
    return (_boundaries_op if torch.compiler.is_compiling() else _boundaries)(starts)


def _boundaries(starts: Tensor) -> Tensor:
    """Of the rows laid end to end. Empty sequences fill it up to one for each token."""
    numbers = pad(starts[:, 1:], (1, 0), value=True).flatten().cumsum(0)
    wanted = torch.arange(1, numbers.shape[0] + 2, device=starts.device)
    return torch.searchsorted(numbers, wanted, out_int32=True)


# Opaque, because Inductor cannot generate a split running sum that it has fused with a reduction.
_boundaries_op = torch.library.custom_op("fa_linear::boundaries", _boundaries, mutates_args=())
_boundaries_op.register_fake(lambda x: x.new_empty(x.numel() + 1, dtype=torch.int32))


def _filter(layer: Any) -> tuple[Tensor, Tensor | None]:
    return layer.conv1d.weight.squeeze(1), layer.conv1d.bias


def _split_heads(layer: Any, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    q, k = (x.unflatten(-1, (-1, layer.head_k_dim)) for x in (q, k))
    return q, k, v.unflatten(-1, (-1, layer.head_v_dim))


def _gates(layer: Any, inputs: _Projections) -> tuple[Tensor, Tensor]:
    wide = state_dtype(inputs.a.dtype)
    time_step = softplus(inputs.a.to(wide) + layer.dt_bias)
    return -layer.A_log.to(wide).exp() * time_step, inputs.b.to(wide).sigmoid()
