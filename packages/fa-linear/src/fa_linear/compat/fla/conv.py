"""fla's short convolution, whose state has `width` columns where ours has `width - 1`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fa_linear import checks
from fa_linear.compat.unsupported import refuse
from fa_linear.conv import api


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Convolve `x`, `(batch, seq, dim)`, and add `residual`. Returns `(out, state or None)`."""
    seq_idx = kwargs.get("seq_idx") if cu_seqlens is None else None
    refuse("causal_conv1d", cp_context=cp_context, seq_idx=seq_idx)
    weight = _required(weight)
    if output_final_state:
        weight = pad(weight, (1, 0))  # a tap of 0 makes the state one column longer
    elif initial_state is not None:
        initial_state = initial_state[..., 1:]
    result = api.causal_conv1d(
        *(x, weight, bias),
        activation=activation,
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        return_final_state=bool(output_final_state),
    )
    if not isinstance(result, tuple):
        return _with_residual(result, residual), None
    out, state = result
    return _with_residual(out, residual), state.to(out.dtype)


@torch.no_grad()  # the original records no gradients either, whatever its inputs require
def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Decode one token for each sequence of `cache`, which advances in place and is returned."""
    weight = _required(weight)
    tokens = x.reshape(-1, weight.shape[0])
    out = api.causal_conv1d_step(tokens, cache, weight, bias, activation=activation)
    return _with_residual(out.view(x.shape), residual), cache


def _required(weight: Tensor | None) -> Tensor:
    if weight is None:
        raise NotImplementedError("fa_linear.compat does not support weight=None in a convolution")
    checks.check_float("weight", weight)
    return weight


def _with_residual(out: Tensor, residual: Tensor | None) -> Tensor:
    return out if residual is None else (out + residual.reshape(out.shape)).to(out.dtype)


class ShortConvolution(nn.Conv1d):
    """`causal_conv1d` with parameters of the names and shapes that fla's checkpoints have."""

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            *(hidden_size, hidden_size, kernel_size),
            padding=kernel_size - 1,
            groups=hidden_size,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self.hidden_size, self.activation = hidden_size, activation

    @property
    def state_size(self) -> int:
        return self.weight.numel()

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns `(out, state or None)`. When it decodes, it advances `cache` in place."""
        if mask is not None:
            x = x * mask[..., None].to(x.dtype)
        if x.shape[1] == 1 and cu_seqlens is None and not torch.is_grad_enabled():
            return self.step(x, residual, cache, output_final_state)
        # Only the device knows whether each of these sequences has one token.
        decodes = cache is not None and cu_seqlens is not None and x.shape[1] == cache.shape[0]
        decodes = decodes and not torch.is_grad_enabled()
        out, state = causal_conv1d(
            *(x, self.weight.squeeze(1), self.bias, residual, cache),
            output_final_state=output_final_state or decodes,
            activation=self.activation,
            cu_seqlens=cu_seqlens,
            **kwargs,
        )
        if decodes and cache is not None and state is not None:
            state = cache.copy_(state)
        return out, state if output_final_state else None

    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Take each token of `x` as the next of a sequence of its own."""
        weight = self.weight.squeeze(1)
        if cache is None:
            cache = x.new_zeros((x.shape[0] * x.shape[1], *weight.shape))
        out, cache = causal_conv1d_update(x, cache, residual, weight, self.bias, self.activation)
        return out, cache if output_final_state else None
