"""The ops of release 0.2, which programs saved by `torch.export` name. Each calls today's op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fa_core.backend import Call
from fa_core.backend.schemas import arguments_by_name
from fa_core.ops.attention import append_and_attend, attend_to_cache, attention
from fa_core.ops.library import DifferentiableOp, library

INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? key_range, "
    "Tensor? sinks, float? scale, float softcap, SymInt window_left, SymInt window_right, "
    "bool deterministic, bool needs_grad, str? backend"
)
_MODIFIERS = (
    "Tensor? bias, Tensor? alibi_slopes, Tensor? dropout_seed, float dropout_p, "
    "bool bias_needs_grad"
)
_AFTER_CACHES = (
    "Tensor cache_seqlens, Tensor? k, Tensor? v, Tensor? page_table, Tensor? cu_seqlens_q, "
    "Tensor? key_range, Tensor? sinks, Tensor? bias, Tensor? alibi_slopes, float? scale, "
    "float softcap, SymInt window_left, SymInt window_right, "
    "bool deterministic, SymInt num_splits, str? backend"
)


def _define(name: str, signature: str, kernel: Callable[..., Any]) -> None:
    """`kernel` takes the arguments by name. PyTorch differentiates and traces through it."""
    library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    op = getattr(torch.ops.fa_core, name).default

    def by_name(*args: Any) -> Any:
        return kernel(**arguments_by_name(op, args, {}))

    library.impl(name, by_name, "CompositeImplicitAutograd")


def define_pair(name: str, inputs: str, today: DifferentiableOp, *extra: str) -> None:
    """`extra` names the arguments that are not a `Call`'s."""

    def arguments(given: dict[str, Any]) -> tuple[Any, ...]:
        return (*[given.pop(name) for name in extra], *Call(**given))

    def forward(**given: Any) -> tuple[Tensor, Tensor]:
        return today.forward(*arguments(given))[:2]

    def backward(out: Tensor, lse: Tensor, dout: Tensor, dlse: Any, **given: Any) -> list[Tensor]:
        return today.backward(out, lse, None, dout, dlse, *arguments(given))

    _define(f"{name}_forward", f"({inputs}) -> (Tensor, Tensor)", forward)
    results = "Tensor out, Tensor lse, Tensor dout, Tensor? dlse"
    _define(f"{name}_backward", f"({results}, {inputs}) -> Tensor[]", backward)


def _define_on_cache(name: str, caches: str, today: Any) -> None:
    def attend(k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, **given: Any) -> Any:
        return today(*Call(k=k_cache, v=v_cache, new_k=k, new_v=v, **given))

    _define(name, f"(Tensor q, {caches}, {_AFTER_CACHES}) -> (Tensor, Tensor)", attend)


define_pair("attention", INPUTS, attention)
define_pair("modified", f"{_MODIFIERS}, {INPUTS}", attention)
_define_on_cache("cache_attend", "Tensor k_cache, Tensor v_cache", attend_to_cache)
_define_on_cache("cache_append_attend", "Tensor(a!) k_cache, Tensor(b!) v_cache", append_and_attend)
