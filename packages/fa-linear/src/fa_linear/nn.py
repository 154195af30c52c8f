"""Layers built from the functions."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from fa_linear import checks
from fa_linear.conv.api import causal_conv1d, causal_conv1d_step
from fa_linear.delta.api import gated_delta_rule
from fa_linear.norm.api import gated_rms_norm
from fa_linear.step.api import gated_delta_rule_step

__all__ = ["GatedDeltaNet", "GatedDeltaNetState", "GatedRMSNorm"]


class GatedRMSNorm(nn.Module):
    """`gated_rms_norm` over a last axis of size `dim`, with a learnable weight."""

    def __init__(
        self,
        dim: int,
        *,
        eps: float = 1e-6,
        activation: str = "silu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.activation = eps, activation
        self.weight = nn.Parameter(torch.empty(dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(x, gate, self.weight, eps=self.eps, activation=self.activation)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, activation={self.activation!r}"


class GatedDeltaNetState(NamedTuple):
    """All that a `GatedDeltaNet` remembers of each sequence."""

    conv: Tensor  # (sequences, channels of q, k and v, conv_width - 1)
    recurrent: Tensor  # (sequences, v_heads, dk, dv), fp32


def _parts(name: str, state: Any) -> tuple[Tensor, Tensor]:
    if isinstance(state, (tuple, list)) and len(state) == 2:
        return state[0], state[1]
    if hasattr(state, "conv") and hasattr(state, "recurrent"):
        return state.conv, state.recurrent
    raise TypeError(
        f"{name} must be a GatedDeltaNetState, such as zero_state() returns, "
        f"got {type(state).__name__}"
    )


class GatedDeltaNet(nn.Module):
    """The linear-attention layer of Qwen3.5 and Qwen3-Next, with Qwen3.5's parameter names.

    Args:
        hidden_size: The width of the input and the output.
        heads: The number of query and key heads, each of size `dk`.
        v_heads: The number of value heads, each of size `dv`. A multiple of `heads`.
        conv_width: How many tokens the convolution of q, k and v spans.
        eps: The epsilon of the norm before the output projection.
    """

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        v_heads: int,
        dk: int = 128,
        dv: int = 128,
        *,
        conv_width: int = 4,
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if heads < 1 or v_heads < 1 or v_heads % heads != 0:
            raise ValueError(
                f"v_heads must be a positive multiple of heads, {heads}, got {v_heads}"
            )
        self.heads, self.v_heads, self.dk, self.dv = heads, v_heads, dk, dv
        channels = 2 * heads * dk + v_heads * dv

        def projection(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False, device=device, dtype=dtype)

        self.in_proj_qkv = projection(hidden_size, channels)
        self.in_proj_z = projection(hidden_size, v_heads * dv)
        self.in_proj_b = projection(hidden_size, v_heads)
        self.in_proj_a = projection(hidden_size, v_heads)
        # Never called: it holds the filters under the name and in the shape that checkpoints use.
        self.conv1d = nn.Conv1d(
            channels, channels, conv_width, groups=channels, bias=False, device=device, dtype=dtype
        )
        self.A_log = nn.Parameter(torch.empty(v_heads, device=device, dtype=dtype))
        self.dt_bias = nn.Parameter(torch.empty(v_heads, device=device, dtype=dtype))
        self.norm = GatedRMSNorm(dv, eps=eps, device=device, dtype=dtype)
        self.out_proj = projection(v_heads * dv, hidden_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Spread the heads' memories from about one token to about a thousand."""
        with torch.no_grad():
            self.A_log.uniform_(1, 16).log_()
            time_step = self.dt_bias.uniform_(math.log(1e-3), math.log(1e-1)).exp_()
            time_step.expm1_().log_()  # the inverse of softplus

    def zero_state(self, sequences: int) -> GatedDeltaNetState:
        """The state of sequences that have no tokens yet, for example as a pool for `step`."""
        weight = self.conv1d.weight
        channels, _, width = weight.shape
        shape = (sequences, self.v_heads, self.dk, self.dv)
        return GatedDeltaNetState(
            weight.new_zeros(sequences, channels, width - 1),
            weight.new_zeros(shape, dtype=checks.state_dtype(weight.dtype)),
        )

    def forward(
        self,
        x: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        initial_state: GatedDeltaNetState | None = None,
        return_final_state: bool = False,
    ) -> Tensor | tuple[Tensor, GatedDeltaNetState]:
        """Mix `x`, `(batch, seq, hidden_size)`, along its sequences. With `cu_seqlens`, batch is 1.

        Returns the output, which has x's shape, or `(output, final_state)`.
        """
        checks.check_tensor("x", x)
        checks.check_rank("x", x, "batch", "seq", "hidden_size")
        conv_state, recurrent_state = (
            (None, None) if initial_state is None else _parts("initial_state", initial_state)
        )
        convolved = causal_conv1d(
            self.in_proj_qkv(x),
            self.conv1d.weight.squeeze(1),
            activation="silu",
            cu_seqlens=cu_seqlens,
            initial_state=conv_state,
            return_final_state=return_final_state,
        )
        qkv, conv_state = convolved if isinstance(convolved, tuple) else (convolved, None)
        mixed = gated_delta_rule(
            *self._split_heads(qkv),
            *self._gates(x),
            normalize_qk=True,
            cu_seqlens=cu_seqlens,
            initial_state=recurrent_state,
            return_final_state=return_final_state,
        )
        if not isinstance(mixed, tuple):
            return self._project_out(mixed, x)
        assert conv_state is not None
        return self._project_out(mixed[0], x), GatedDeltaNetState(conv_state, mixed[1])

    @torch.no_grad()
    def step(
        self, x: Tensor, state: GatedDeltaNetState, *, state_indices: Tensor | None = None
    ) -> Tensor:
        """Decode one token for each row of `x`, `(batch, hidden_size)`, updating `state` in place.

        `state_indices` gives each row's place in `state`, or -1 for a padding row.
        """
        checks.check_tensor("x", x)
        checks.check_rank("x", x, "batch", "hidden_size")
        conv_state, recurrent_state = _parts("state", state)
        qkv = causal_conv1d_step(
            self.in_proj_qkv(x),
            conv_state,
            self.conv1d.weight.squeeze(1),
            activation="silu",
            state_indices=state_indices,
        )
        mixed = gated_delta_rule_step(
            *self._split_heads(qkv),
            *self._gates(x),
            recurrent_state,
            normalize_qk=True,
            state_indices=state_indices,
        )
        return self._project_out(mixed, x)

    def _split_heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        keys = self.heads * self.dk
        q, k, v = qkv.split([keys, keys, self.v_heads * self.dv], -1)
        return (
            q.unflatten(-1, (self.heads, self.dk)),
            k.unflatten(-1, (self.heads, self.dk)),
            v.unflatten(-1, (self.v_heads, self.dv)),
        )

    def _gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        wide = checks.state_dtype(x.dtype)
        time_step = softplus(self.in_proj_a(x).to(wide) + self.dt_bias)
        return -self.A_log.to(wide).exp() * time_step, self.in_proj_b(x).to(wide).sigmoid()

    def _project_out(self, mixed: Tensor, x: Tensor) -> Tensor:
        gate = self.in_proj_z(x).unflatten(-1, (self.v_heads, self.dv))
        return self.out_proj(self.norm(mixed, gate).flatten(-2))
