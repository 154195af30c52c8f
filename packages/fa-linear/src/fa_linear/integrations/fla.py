"""Run fla's `chunk_gated_delta_rule` and `chunk_kda` on fa-linear: `register()`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

from fla import backends
from fla.ops import gated_delta_rule, kda

from fa_linear import selftest
from fa_linear.compat.fla import chunk_gated_delta_rule, chunk_kda
from fa_linear.delta.api import prepare
from fa_linear.delta.ops import DeltaInputs, check_gpu_accepts

__all__ = ["register"]

# What fla 0.6.2 reads from `**kwargs` and the drop-in follows. Any other might change the result.
_KNOWN_KEYWORDS = {"use_gate_in_kernel", "A_log", "dt_bias", "transpose_state_layout", "chunk_size"}


def register() -> None:
    """Make fa-linear fla's first choice for those two functions, in this process.

    Calls that it cannot honour go to fla as before. `FLA_FA_LINEAR=0` sends all of them there.
    """
    if os.environ.get("FLA_DISABLE_BACKEND_DISPATCH") == "1":
        raise RuntimeError("FLA_DISABLE_BACKEND_DISPATCH=1 makes fla ignore its backends: unset it")
    for theirs, ours in (
        (gated_delta_rule.chunk_gated_delta_rule, chunk_gated_delta_rule),
        (kda.chunk_kda, chunk_kda),
    ):
        backends.register(theirs, backend=_FlaBackend, verifier=_verifier(ours))(ours)


class _FlaBackend(backends.BaseBackend):
    backend_type = "fa_linear"
    env_var = "FLA_FA_LINEAR"
    priority = 2  # before FlashQLA, which takes part by being installed


def _verifier(drop_in: Callable[..., Any]) -> Callable[..., tuple[bool, str | None]]:
    signature = inspect.signature(drop_in)
    names = tuple(signature.parameters)

    def verify(*args: Any, **kwargs: Any) -> tuple[bool, str | None]:
        """fla takes an exception as a refusal too, and logs its message as the reason."""
        unknown = kwargs.keys() - signature.parameters.keys() - _KNOWN_KEYWORDS
        if unknown:
            return False, f"{', '.join(sorted(unknown))} is not supported"
        reason = _refusal(dict(zip(names, args, strict=False)) | kwargs)
        return reason is None, reason

    return verify


def _refusal(given: dict[str, Any]) -> str | None:
    if given.get("cp_context") is not None:
        return "cp_context is not supported"
    if given.get("return_intermediate_states"):
        return "return_intermediate_states is not supported"
    q, k, v, g, beta = (given[name] for name in DeltaInputs._fields[:5])
    state = given.get("initial_state")
    if state is not None and (given.get("state_v_first") or given.get("transpose_state_layout")):
        state = state.mT
    options = (given.get("cu_seqlens"), state, given.get("scale"), False, False)
    inputs = prepare(DeltaInputs(q, k, v, g, beta, *options))
    if not inputs.q.dtype == q.dtype == k.dtype == v.dtype:
        return "autocast would cast q, k or v, which fla does not"
    if not q.is_cpu:
        check_gpu_accepts(inputs)
        if g.ndim == 4 and not selftest.KDA.works(q.device):
            return "the KDA kernels have not passed their self-test, and fla's beat the reference"
    return None
