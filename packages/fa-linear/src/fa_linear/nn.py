"""Layers built from the functions."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from fa_linear import checks, gates
from fa_linear.conv.api import causal_conv1d, causal_conv1d_step
from fa_linear.delta.api import gated_delta_rule
from fa_linear.norm.api import gated_rms_norm
from fa_linear.step.api import gated_delta_rule_step

__all__ = ["GatedDeltaNet", "GatedDeltaNetState", "GatedRMSNorm", "KimiDeltaAttention"]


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
    """All that a `GatedDeltaNet` or a `KimiDeltaAttention` remembers of each sequence."""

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


def _spread_memories(A_log: Tensor, dt_bias: Tensor) -> None:
    """From about one token to about a thousand."""
    with torch.no_grad():
        A_log.uniform_(1, 16).log_()
        time_step = dt_bias.uniform_(math.log(1e-3), math.log(1e-1)).exp_()
        time_step.expm1_().log_()  # the inverse of softplus


class _DeltaLayer(nn.Module):
    """A convolution and the delta rule, between a subclass's projections."""

    heads: int
    v_heads: int
    dk: int
    dv: int
    # Never called: it holds the filters under the name and in the shape that checkpoints use.
    conv1d: nn.Conv1d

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
            self._project_in(x),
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
        self,
        x: Tensor,
        state: GatedDeltaNetState,
        *,
        state_indices: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """Decode `x`, `(batch, hidden_size)` or `(batch, seq, hidden_size)`, updating `state`.

        `state_indices` gives each sequence's place in `state`, or -1 for padding.
        """
        checks.check_tensor("x", x)
        if x.ndim != 3:
            checks.check_rank("x", x, "batch", "hidden_size")
        conv_state, recurrent_state = _parts("state", state)
        qkv = causal_conv1d_step(
            self._project_in(x),
            conv_state,
            self.conv1d.weight.squeeze(1),
            activation="silu",
            state_indices=state_indices,
            cu_seqlens=cu_seqlens,
        )
        mixed = gated_delta_rule_step(
            *self._split_heads(qkv),
            *self._gates(x),
            recurrent_state,
            normalize_qk=True,
            state_indices=state_indices,
            cu_seqlens=cu_seqlens,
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

    def _project_in(self, x: Tensor) -> Tensor:
        """q, k and v side by side."""
        raise NotImplementedError

    def _gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """g and beta."""
        raise NotImplementedError

    def _project_out(self, mixed: Tensor, x: Tensor) -> Tensor:
        raise NotImplementedError


class GatedDeltaNet(_DeltaLayer):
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
        self.conv1d = nn.Conv1d(
            channels, channels, conv_width, groups=channels, bias=False, device=device, dtype=dtype
        )
        self.A_log = nn.Parameter(torch.empty(v_heads, device=device, dtype=dtype))
        self.dt_bias = nn.Parameter(torch.empty(v_heads, device=device, dtype=dtype))
        self.norm = GatedRMSNorm(dv, eps=eps, device=device, dtype=dtype)
        self.out_proj = projection(v_heads * dv, hidden_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _spread_memories(self.A_log, self.dt_bias)

    def _project_in(self, x: Tensor) -> Tensor:
        return self.in_proj_qkv(x)

    def _gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        wide = checks.state_dtype(x.dtype)
        time_step = softplus(self.in_proj_a(x).to(wide) + self.dt_bias)
        return -self.A_log.to(wide).exp() * time_step, self.in_proj_b(x).to(wide).sigmoid()

    def _project_out(self, mixed: Tensor, x: Tensor) -> Tensor:
        gate = self.in_proj_z(x).unflatten(-1, (self.v_heads, self.dv))
        return self.out_proj(self.norm(mixed, gate).flatten(-2))


class _ForgetGate(nn.Module):
    """KDA's g, from a projection of low rank."""

    def __init__(
        self, hidden_size: int, heads: int, head_dim: int, lower_bound: float | None, **factory: Any
    ) -> None:
        super().__init__()
        self.heads, self.lower_bound = heads, lower_bound
        self.f_a_proj = nn.Linear(hidden_size, head_dim, bias=False, **factory)
        self.f_b_proj = nn.Linear(head_dim, heads * head_dim, bias=False, **factory)
        self.dt_bias = nn.Parameter(torch.empty(heads * head_dim, **factory))
        self.A_log = nn.Parameter(torch.empty(1, 1, heads, 1, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _spread_memories(self.A_log, self.dt_bias)

    def forward(self, x: Tensor) -> Tensor:
        wide = checks.state_dtype(x.dtype)
        raw = self.f_b_proj(self.f_a_proj(x)).to(wide) + self.dt_bias
        raw, rate = raw.unflatten(-1, (self.heads, -1)), self.A_log.to(wide).exp().view(-1, 1)
        return gates.log_decay(raw, rate, self.lower_bound)


class KimiDeltaAttention(_DeltaLayer):
    """The linear-attention layer of Kimi Linear, with the parameter names of transformers.

    Args:
        hidden_size: The width of the input and the output.
        heads: The number of heads, whose q, k and v are each of size `head_dim`.
        conv_width: How many tokens the convolution of q, k and v spans.
        eps: The epsilon of the norm before the output projection.
        lower_bound: If given, a negative number to which a sigmoid confines g.
    """

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        head_dim: int = 128,
        *,
        conv_width: int = 4,
        eps: float = 1e-6,
        lower_bound: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if heads < 1:
            raise ValueError(f"heads must be at least 1, got {heads}")
        if lower_bound is not None and checks.finite_float("lower_bound", lower_bound) >= 0:
            raise ValueError(f"lower_bound must be negative, got {lower_bound}")
        self.heads = self.v_heads = heads
        self.dk = self.dv = head_dim
        width = heads * head_dim
        factory: dict[str, Any] = {"device": device, "dtype": dtype}

        def projection(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False, **factory)

        self.q_proj = projection(hidden_size, width)
        self.k_proj = projection(hidden_size, width)
        self.v_proj = projection(hidden_size, width)
        self.conv1d = nn.Conv1d(
            3 * width, 3 * width, conv_width, groups=3 * width, bias=False, **factory
        )
        self.forget_gate = _ForgetGate(hidden_size, heads, head_dim, lower_bound, **factory)
        self.b_proj = projection(hidden_size, heads)
        self.g_a_proj = projection(hidden_size, head_dim)
        self.g_b_proj = projection(head_dim, width)
        self.o_norm = GatedRMSNorm(head_dim, eps=eps, activation="sigmoid", **factory)
        self.o_proj = projection(width, hidden_size)

    def _project_in(self, x: Tensor) -> Tensor:
        return torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1)

    def _gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.forget_gate(x), self.b_proj(x).to(checks.state_dtype(x.dtype)).sigmoid()

    def _project_out(self, mixed: Tensor, x: Tensor) -> Tensor:
        gate = self.g_b_proj(self.g_a_proj(x)).unflatten(-1, (self.heads, self.dv))
        return self.o_proj(self.o_norm(mixed, gate).flatten(-2))
