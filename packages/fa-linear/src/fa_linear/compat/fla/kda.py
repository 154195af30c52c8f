"""fla's two entry points to Kimi Delta Attention."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fa_linear import checks, gates
from fa_linear.compat.fla.delta import strength
from fa_linear.compat.fla.recurrent import FlaOptions, VllmPool, chunked, recurrent
from fa_linear.compat.unsupported import refuse


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gated_delta_rule` as `(out, final_state or None)`. Like fla, it ignores unknown keywords."""
    refuse(
        "chunk_kda", cp_context=cp_context, return_intermediate_states=return_intermediate_states
    )
    _check_gate(g)
    if use_gate_in_kernel:
        if safe_gate and lower_bound is None:
            raise ValueError("safe_gate=True with use_gate_in_kernel=True needs lower_bound")
        g = _log_decay(g, kwargs.get("A_log"), kwargs.get("dt_bias"), lower_bound)
    beta = strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = state_v_first or kwargs.get("transpose_state_layout", False)
    options = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, v_first)
    return chunked((q, k, v, g, beta), FlaOptions(*options, cu_seqlens))


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    inplace_final_state: bool | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The same function. Only vLLM's three keywords make it modify `initial_state`."""
    checks.check_float("v", v)
    checks.check_rank("v", v, "batch", "seq", "v_heads", "dv")
    _check_gate(g)
    if use_gate_in_kernel:
        g = _log_decay(g, A_log, dt_bias, lower_bound)
    beta = strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = state_v_first or kwargs.get("transpose_state_layout", False)
    options = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, v_first)
    pool = VllmPool(inplace_final_state, ssm_state_indices, num_accepted_tokens)
    return recurrent((q, k, v, g, beta), FlaOptions(*options, cu_seqlens), pool)


def _check_gate(g: Tensor) -> None:
    checks.check_float("g", g)
    checks.check_rank("g", g, "batch", "seq", "v_heads", "dk")


def _log_decay(
    raw: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> Tensor:
    raw, (v_heads, dk) = raw.to(checks.state_dtype(raw.dtype)), raw.shape[2:]
    if dt_bias is not None:
        raw = raw + _by_head("dt_bias", dt_bias, v_heads, dk, raw)
    rate = 1.0 if A_log is None else _by_head("A_log", A_log, v_heads, 1, raw).exp()
    return gates.log_decay(raw, rate, lower_bound)


def _by_head(name: str, parameter: Tensor, v_heads: int, width: int, like: Tensor) -> Tensor:
    checks.check_float(name, parameter, like.device)
    if parameter.numel() != v_heads * width:
        raise ValueError(
            f"{name} must have {width} for each of {v_heads} heads, got shape "
            f"{tuple(parameter.shape)}"
        )
    return parameter.reshape(v_heads, width).to(like.dtype)
