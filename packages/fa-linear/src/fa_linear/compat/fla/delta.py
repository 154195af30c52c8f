"""fla's two entry points to the gated delta rule."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fa_linear import checks
from fa_linear.compat.unsupported import refuse
from fa_linear.delta.api import gated_delta_rule
from fa_linear.step.api import gated_delta_rule_step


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
    result = gated_delta_rule(
        *(q, k, v, g, _strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)),
        scale=scale,
        normalize_qk=bool(use_qk_l2norm_in_kernel),
        cu_seqlens=cu_seqlens,
        initial_state=initial_state.mT if v_first and initial_state is not None else initial_state,
        return_final_state=bool(output_final_state),
    )
    if not isinstance(result, tuple):
        return result, None
    out, state = result
    return out, state.mT.contiguous() if v_first else state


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
) -> tuple[Tensor, Tensor | None]:
    """The same function. `g` is 0 and `beta` 1 by default, and `initial_state` is not modified."""
    refuse("fused_recurrent_gated_delta_rule", gk=gk, gv=gv)
    checks.check_float("v", v)
    checks.check_rank("v", v, "batch", "seq", "v_heads", "dv")
    if use_gate_in_kernel:
        g = _log_decay(g, A_log, dt_bias)
    g = v.new_zeros(v.shape[:3]) if g is None else g
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    beta = _strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    v_first = state_v_first or transpose_state_layout
    checks.check_float("q", q)
    checks.check_float("k", k)
    q, k, v = checks.autocast(q, k, v)
    if v.shape[1] > 1 or initial_state is None or cu_seqlens is not None or torch.is_grad_enabled():
        # The chunked kernels take only 16 bits.
        qkv = _in_one_dtype(q, k, v, narrowest=v.is_cuda)
        out, final_state = chunk_gated_delta_rule(
            *(*qkv, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel),
            state_v_first=v_first,
            cu_seqlens=cu_seqlens,
        )
        return out.to(v.dtype), final_state
    qkv = _in_one_dtype(q, k, v, narrowest=False)
    state = initial_state.to(checks.state_dtype(qkv[0].dtype), copy=True)
    out = gated_delta_rule_step(
        *(*qkv, g, beta, state.mT if v_first else state),
        scale=scale,
        normalize_qk=bool(use_qk_l2norm_in_kernel),
    )
    return out.to(v.dtype), state if output_final_state else None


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


def _log_decay(g: Tensor | None, A_log: Tensor | None, dt_bias: Tensor | None) -> Tensor:
    if g is None or A_log is None:
        raise ValueError("use_gate_in_kernel=True needs both g and A_log")
    wide = checks.state_dtype(g.dtype)
    time_step = softplus(g.to(wide) if dt_bias is None else g.to(wide) + dt_bias)
    return -A_log.to(wide).exp() * time_step


def _strength(beta: Tensor, is_logit: bool, up_to_two: bool) -> Tensor:
    if not is_logit:
        if up_to_two:
            raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
        return beta
    strength = beta.to(checks.state_dtype(beta.dtype)).sigmoid()
    return 2 * strength if up_to_two else strength
