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
from fa_core.backend.sequence_starts import as_cu_seqlens
from fa_linear.checks import state_dtype

# A log decay whose exponential is 0 even in float64.
_FORGET = -1000.0


class _Projections(NamedTuple):
    qkv: Tensor  # (batch, seq, channels)
    z: Tensor  # (batch, seq, v_heads, dv)
    b: Tensor  # (batch, seq, v_heads)
    a: Tensor


@force_accelerate_hooks(["conv1d", "norm"])  # their weights are read without calling them
def forward(
    layer: Any,
    hidden_states: Tensor,
    cache_params: Any = None,
    attention_mask: Tensor | None = None,
    *,
    starts: Tensor | None,
    cu_seq_lens_q: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask[..., None].to(hidden_states.dtype)
    batch, seq, _width = hidden_states.shape
    inputs = _project(layer, hidden_states)
    if seq == 1 and _can_step(layer, cache_params):
        mixed = _step(layer, inputs, cache_params.layers[layer.layer_idx])
    elif cu_seq_lens_q is not None and batch == 1 and cache_params is None:
        mixed = _mix_packed(layer, inputs, cu_seq_lens_q)
    else:
        mixed = _mix(layer, inputs, starts, cache_params)
    norm = layer.norm
    gated = fa_linear.gated_rms_norm(
        mixed, inputs.z, norm.weight, eps=norm.variance_epsilon, activation=norm.activation
    )
    return layer.out_proj(gated.flatten(2))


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


def _step(layer: Any, inputs: _Projections, states: Any) -> Tensor:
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
    out, state = fa_linear.gated_delta_rule(
        q, k, v, g, beta, normalize_qk=True, initial_state=state, return_final_state=True
    )
    cache.update_recurrent_state(state, layer.layer_idx)
    return out


def _convolve(layer: Any, x: Tensor, starts: Tensor | None, cache: Any) -> Tensor:
    batch, seq, _ = x.shape
    if cache is not None:  # it puts the tokens that it remembers in front
        width = layer.conv_kernel_size
        x = cache.update_conv_state(x.mT, layer.layer_idx, conv_kernel_size=width).mT
    history, rows, cu_seqlens = x.shape[1] - seq, x, None
    if starts is not None:
        rows = x.flatten(0, 1)[None]
        cu_seqlens = as_cu_seqlens(pad(starts.expand(batch, -1), (history, 0)))
    out = fa_linear.causal_conv1d(
        rows, *_filter(layer), activation=layer.activation, cu_seqlens=cu_seqlens
    )
    return out.view(x.shape)[:, history:]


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
