"""The ops of attention on one device, and the way from a checked call into them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fa_core.backend import Call, derivatives, in_place
from fa_core.ops import execution, fast_path
from fa_core.ops.library import DifferentiableOp, call_schema, define, fake_results, library


def attend(call: Call) -> tuple[Tensor, Tensor]:
    """Run the op that fits, and return `(out, lse)`."""
    if call.cache_seqlens is not None:
        if fast_path.is_unwatched(call):
            return execution.forward(call)[:2]
        return in_place.run(attend_to_cache if call.new_k is None else append_and_attend, *call)
    if call.dropout_p > 0:
        call = call._replace(dropout_seed=draw_seed(call.q.device))
    return attention.run(call)


def draw_seed(device: torch.device) -> Tensor:
    """An ordinary random op: checkpointing repeats it, and a CUDA graph draws it anew."""
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)


def _attend_to_cache(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    if call.new_k is not None:
        raise ValueError("attend_to_cache does not write, so new_k must be None, got a tensor")
    return execution.forward(call)[:2]


def _append_and_attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    return execution.forward(Call(*arguments))[:2]


def _cache_op(name: str, kernel: Any, *written: str) -> Any:
    op = define(name, f"({call_schema(*written)}) -> (Tensor, Tensor)", kernel, fake_results)
    derivatives.refuse_backward(library, op, "attention_with_kvcache")
    return op


attention = DifferentiableOp("attend", execution.forward, execution.backward)
# The first declares no write, so its caches may be expanded or overlap.
attend_to_cache = _cache_op("attend_to_cache", _attend_to_cache)
append_and_attend = _cache_op("append_and_attend", _append_and_attend, "k", "v")
