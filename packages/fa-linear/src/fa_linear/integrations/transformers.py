"""The forward of transformers' delta-rule layers on fa-linear.

It runs on the stock module's parameters and keeps the stock cache's layout.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.accelerate import force_accelerate_hooks

import fa_linear
from fa_linear.integrations.anatomy import LayerInputs, anatomy_of

__all__ = ["gated_delta_net_forward", "knows_layer"]

# A log decay whose exponential is 0 even in float64.
_FORGET = -1000.0


def knows_layer(layer: Any) -> bool:
    """Whether `gated_delta_net_forward` can run this module."""
    return anatomy_of(layer) is not None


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
        layer: A Gated DeltaNet or KDA module, such as that of Qwen3.5 or Kimi Linear.
        hidden_states: `(batch, seq, hidden)`.
        cache: The model's cache, which is continued and updated.
        padding_mask: `(batch, seq)`, 0 at padding.
        starts: Boolean `(batch, seq)` or `(1, seq)`, true at each token that begins a packed
            sequence, other than a row's first.
        cu_seqlens: The same boundaries as `starts`, if they are known in this form too. It is
            faster for one row without a cache.
    """
    anatomy = anatomy_of(layer)
    if anatomy is None:
        raise TypeError(
            f"layer must be a delta-rule layer of transformers, got {type(layer).__name__}"
        )
    if cu_seqlens is not None and starts is None and hidden_states.shape[1] > 1:
        raise ValueError("cu_seqlens must come with the starts that it implies")
    if padding_mask is not None:
        hidden_states = hidden_states * padding_mask[..., None].to(hidden_states.dtype)
    batch, seq, _width = hidden_states.shape
    inputs = anatomy.project(layer, hidden_states)
    if seq == 1 and _can_step(layer, cache):
        mixed = _step(layer, inputs, cache)
    elif cu_seqlens is not None and batch == 1 and cache is None:
        mixed = _mix_packed(layer, inputs, cu_seqlens)
    else:
        mixed = _mix(layer, inputs, starts, cache)
    gated = _normalize(getattr(layer, anatomy.norm), mixed, inputs.z)
    return getattr(layer, anatomy.out_proj)(gated.flatten(2))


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


def _has_state(layer: Any, cache: Any) -> bool:
    return cache is not None and cache.has_previous_state(layer.layer_idx, state_idx=0)


def _can_step(layer: Any, cache: Any) -> bool:
    """Steps have no gradients, and overwrite the tokens that a recording cache must keep."""
    if torch.is_grad_enabled() or not _has_state(layer, cache):
        return False
    return not cache.layers[layer.layer_idx].record_past


def _step(layer: Any, inputs: LayerInputs, cache: Any) -> Tensor:
    states = cache.layers[layer.layer_idx]
    if hasattr(cache, "increase_count"):  # later releases count a linear layer's tokens
        cache.increase_count(layer.layer_idx, 0)
    qkv = fa_linear.causal_conv1d_step(
        inputs.qkv, states.conv_states[0], *_filter(layer), activation=layer.activation
    )
    (q, k, v), g, beta = _split_heads(inputs, qkv), inputs.g, inputs.beta
    state = states.recurrent_states[0]
    return fa_linear.gated_delta_rule_step(q, k, v, g, beta, state, normalize_qk=True)


def _mix_packed(layer: Any, inputs: LayerInputs, cu_seqlens: Tensor) -> Tensor:
    qkv = fa_linear.causal_conv1d(
        inputs.qkv, *_filter(layer), activation=layer.activation, cu_seqlens=cu_seqlens
    )
    (q, k, v), g, beta = _split_heads(inputs, qkv), inputs.g, inputs.beta
    return fa_linear.gated_delta_rule(q, k, v, g, beta, normalize_qk=True, cu_seqlens=cu_seqlens)


def _mix(layer: Any, inputs: LayerInputs, starts: Tensor | None, cache: Any) -> Tensor:
    """Rows that may continue a cache, and may hold a number of sequences that the host lacks."""
    state = None
    if _has_state(layer, cache):
        state = cache.layers[layer.layer_idx].recurrent_states[0]
        state = state.clone() if torch.is_grad_enabled() else state  # the cache overwrites it
    q, k, v = _split_heads(inputs, _convolve(layer, inputs.qkv, starts, cache))
    g, beta = inputs.g, inputs.beta
    if starts is not None:
        # `cu_seqlens` would need an entry for each token, and each costs a chunk of memory.
        g = g.masked_fill(starts[(..., *[None] * (g.ndim - 2))], _FORGET)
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


def _split_heads(inputs: LayerInputs, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    keys, (v_heads, dv) = inputs.heads * inputs.dk, inputs.z.shape[2:]
    q, k, v = qkv.split([keys, keys, v_heads * dv], -1)
    q, k = (x.unflatten(-1, (inputs.heads, inputs.dk)) for x in (q, k))
    return q, k, v.unflatten(-1, (v_heads, dv))
