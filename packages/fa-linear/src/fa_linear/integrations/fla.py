"""Run fla's `chunk_gated_delta_rule` on fa-linear: `register()`."""

from __future__ import annotations

import os
from typing import Any

from fla import backends
from fla.ops import gated_delta_rule as their_module
from torch import Tensor

from fa_linear import checks
from fa_linear.compat.fla import chunk_gated_delta_rule
from fa_linear.delta.api import prepare
from fa_linear.delta.ops import KERNEL_DTYPES, DeltaInputs

__all__ = ["register"]

# What fla 0.6.2 reads from `**kwargs` and the drop-in follows. Any other might change the result.
_KNOWN_KEYWORDS = {"use_gate_in_kernel", "A_log", "dt_bias", "transpose_state_layout", "chunk_size"}


def register() -> None:
    """Make fa-linear fla's first choice for `chunk_gated_delta_rule`, in this process.

    Calls that it cannot honour go to fla as before. `FLA_FA_LINEAR=0` sends all of them there.
    """
    if os.environ.get("FLA_DISABLE_BACKEND_DISPATCH") == "1":
        raise RuntimeError("FLA_DISABLE_BACKEND_DISPATCH=1 makes fla ignore its backends: unset it")
    entry_point = their_module.chunk_gated_delta_rule
    backends.register(entry_point, backend=_FlaBackend, verifier=_verify)(chunk_gated_delta_rule)


class _FlaBackend(backends.BaseBackend):
    backend_type = "fa_linear"
    env_var = "FLA_FA_LINEAR"
    priority = 2  # before FlashQLA, which takes part by being installed


def _verify(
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
) -> tuple[bool, str | None]:
    """fla takes an exception as a refusal too, and logs its message as the reason."""
    if cp_context is not None:
        return False, "cp_context is not supported"
    if return_intermediate_states:
        return False, "return_intermediate_states is not supported"
    if unknown := kwargs.keys() - _KNOWN_KEYWORDS:
        return False, f"{', '.join(sorted(unknown))} is not supported"
    if initial_state is not None and (state_v_first or kwargs.get("transpose_state_layout")):
        initial_state = initial_state.mT
    inputs = prepare(DeltaInputs(q, k, v, g, beta, cu_seqlens, initial_state, scale, False, False))
    if not inputs.q.dtype == q.dtype == k.dtype == v.dtype:
        return False, "autocast would cast q, k or v, which fla does not"
    if not q.is_cpu:
        checks.check_kernels_accept("q", q, KERNEL_DTYPES)
        checks.check_kernel_head_dims(q, v)
    return True, None
