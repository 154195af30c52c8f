"""The ways in which transformers' delta-rule layers arrange their parameters.

A layer is known by the names of its submodules, whatever its family. Between these projections and
its norm, every one has the same convolution and the same delta rule.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fa_linear.checks import state_dtype


class LayerInputs(NamedTuple):
    qkv: Tensor  # (batch, seq, channels), before the convolution
    z: Tensor  # (batch, seq, v_heads, dv), the norm's gate
    g: Tensor  # (batch, seq, v_heads), or with a last axis of dk
    beta: Tensor
    heads: int
    dk: int


class LayerAnatomy(NamedTuple):
    project: Callable[[Any, Tensor], LayerInputs]
    own_parts: tuple[str, ...]
    norm: str
    out_proj: str


def anatomy_of(layer: Any) -> LayerAnatomy | None:
    """Submodules beyond these are left to the hooks of whoever added them."""
    for anatomy in _ANATOMIES:
        parts = (*anatomy.own_parts, "conv1d", anatomy.norm, anatomy.out_proj)
        if all(hasattr(layer, name) for name in parts):
            return anatomy
    return None


def _fused(layer: Any, x: Tensor) -> LayerInputs:
    """As in Qwen3.5."""
    z = layer.in_proj_z(x).unflatten(-1, (-1, layer.head_v_dim))
    return _scalar_decay(layer, layer.in_proj_qkv(x), z, layer.in_proj_b(x), layer.in_proj_a(x))


def _interleaved(layer: Any, x: Tensor) -> LayerInputs:
    """As in Qwen3-Next, whose projections go by head."""
    *qkv, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return _scalar_decay(layer, torch.cat([part.flatten(2) for part in qkv], -1), z, b, a)


def _separate(layer: Any, x: Tensor) -> LayerInputs:
    """As in OLMo Hybrid."""
    z = layer.g_proj(x).unflatten(-1, (-1, layer.head_v_dim))
    inputs = _scalar_decay(layer, _joined_qkv(layer, x), z, layer.b_proj(x), layer.a_proj(x))
    return inputs._replace(beta=2 * inputs.beta) if layer.allow_neg_eigval else inputs


def _kda(layer: Any, x: Tensor) -> LayerInputs:
    """As in Kimi Linear. The layer's own module knows which form its gate has."""
    z = layer.g_proj(x) if hasattr(layer, "g_proj") else layer.g_b_proj(layer.g_a_proj(x))
    z, beta = z.unflatten(-1, (-1, layer.head_dim)), _strength(layer.b_proj(x))
    qkv, g = _joined_qkv(layer, x), layer.forget_gate(x)
    return LayerInputs(qkv, z, g, beta, layer.num_heads, layer.head_dim)


def _scalar_decay(layer: Any, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor) -> LayerInputs:
    wide = state_dtype(a.dtype)
    g = -layer.A_log.to(wide).exp() * softplus(a.to(wide) + layer.dt_bias)
    return LayerInputs(qkv, z, g, _strength(b), layer.num_k_heads, layer.head_k_dim)


def _joined_qkv(layer: Any, x: Tensor) -> Tensor:
    return torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], -1)


def _strength(logit: Tensor) -> Tensor:
    return logit.to(state_dtype(logit.dtype)).sigmoid()


_SEPARATE = ("q_proj", "k_proj", "v_proj", "b_proj")
_ANATOMIES = (
    LayerAnatomy(
        _fused, ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), "norm", "out_proj"
    ),
    LayerAnatomy(_interleaved, ("in_proj_qkvz", "in_proj_ba"), "norm", "out_proj"),
    LayerAnatomy(_separate, (*_SEPARATE, "a_proj", "g_proj"), "o_norm", "o_proj"),
    LayerAnatomy(_kda, (*_SEPARATE, "forget_gate", "g_a_proj", "g_b_proj"), "o_norm", "o_proj"),
    LayerAnatomy(_kda, (*_SEPARATE, "forget_gate", "g_proj"), "o_norm", "o_proj"),
)
