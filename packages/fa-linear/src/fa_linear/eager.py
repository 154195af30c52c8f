"""Sparing eager calls the host's time.

Where nothing in PyTorch watches ops, they go round its dispatcher. Tensors that repeat the shapes,
dtypes and devices of an earlier call are not checked again. If they repeat its layouts too, the
delta rule and its step reuse the launch that was prepared for it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _get_tracing_state, _is_any_autocast_enabled

from fa_core.backend import in_place, watching
from fa_core.backend.repeats import Repeats, signature_of

_MOST_REMEMBERED = 1024
_accepted: set[Hashable] = set()
_prepared: Repeats[tuple[Callable[..., Any] | None]] = Repeats()


def prepared(prepare: Callable[..., Any], *tensors: Any) -> Callable[..., Any] | None:
    """What `prepare(*tensors)` gave for these layouts, or None to take the long way.

    It must check the tensors, and its result must not keep them.
    """
    if watching.is_watching() or _is_any_autocast_enabled():
        return None
    signature = signature_of((prepare, torch.is_grad_enabled()), tensors)
    if signature is None:
        return None
    known = _prepared.recall(signature)
    if known is None:
        needs_grad = torch.is_grad_enabled() and _any_requires_grad(*tensors)
        is_plain = not needs_grad and watching.are_plain(signature[1])
        known = (prepare(*tensors) if is_plain else None,)
        _prepared.remember(signature, known)
    return known[0]


def run_step(
    op: Any, kernel: Callable[..., Tensor], tensors: Sequence[Tensor | None], *options: Any
) -> Tensor:
    """Run a step's op, or its `kernel` directly, after `in_place.refuse_gradients`."""
    if watching.is_unwatched(tensors):
        return kernel(*tensors, *options)
    return in_place.run(op, *tensors, *options)


def checked(check: Callable[..., tuple[Tensor, ...]], *tensors: Any) -> tuple[Tensor, ...]:
    """`check(*tensors)`, which judges their metadata and returns the first three after autocast."""
    if torch.compiler.is_compiling() or _is_any_autocast_enabled() or _get_tracing_state():
        return check(*tensors)
    key: list[Any] = [check]
    for x in tensors:
        if type(x) is Tensor:
            key += (x.shape, x.dtype, x.device)
        elif x is None:
            key.append(None)
        else:
            return check(*tensors)
    signature = tuple(key)
    if signature not in _accepted:
        check(*tensors)
        if len(_accepted) >= _MOST_REMEMBERED:
            _accepted.clear()
        _accepted.add(signature)
    return tensors[:3]
