"""fla's two entry points to the gated delta rule."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from fa_linear import checks
from fa_linear.compat.fla.recurrent import FlaOptions, VllmPool, chunked, recurrent
from fa_linear.compat.unsupported import refuse


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gated_delta_rule` as `(out, final_state or None)`. Like fla, it ignores unknown keywords."""
    refuse(
        "chunk_gated_delta_rule",
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states,
        head_first=kwargs.get("head_first"),
    )
    if kwargs.get("use_gate_in_kernel"):
        g = _log_decay(g, kwargs.get("A_log"), kwargs.get("dt_bias"))
    v_first = state_v_first or kwargs.get("transpose_state_layout", False)
    beta = strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, v_first)
    return chunked((q, k, v, g, beta), FlaOptions(*options, cu_seqlens))


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
    inplace_final_state: bool | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The same function. `g` is 0 and `beta` 1 by default.

    Only vLLM's three keywords make it modify `initial_state`.
    """
    refuse("fused_recurrent_gated_delta_rule", gk=gk, gv=gv)
    checks.check_float("v", v)
    checks.check_rank("v", v, "batch", "seq", "v_heads", "dv")
    if use_gate_in_kernel:
        g = _log_decay(g, A_log, dt_bias)
    g = v.new_zeros(v.shape[:3]) if g is None else g
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    beta = strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = state_v_first or transpose_state_layout
    options = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, v_first)
    pool = VllmPool(inplace_final_state, ssm_state_indices, num_accepted_tokens)
    return recurrent((q, k, v, g, beta), FlaOptions(*options, cu_seqlens), pool)


def _log_decay(g: Tensor | None, A_log: Tensor | None, dt_bias: Tensor | None) -> Tensor:
    if g is None or A_log is None:
        raise ValueError("use_gate_in_kernel=True needs both g and A_log")
    wide = checks.state_dtype(g.dtype)
    time_step = softplus(g.to(wide) if dt_bias is None else g.to(wide) + dt_bias)
    return -A_log.to(wide).exp() * time_step


def strength(beta: Tensor, is_logit: bool, up_to_two: bool) -> Tensor:
    if not is_logit:
        if up_to_two:
            raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
        return beta
    sigmoid = beta.to(checks.state_dtype(beta.dtype)).sigmoid()
    return 2 * sigmoid if up_to_two else sigmoid
