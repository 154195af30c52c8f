"""From a user's keywords to a `Call`. `torch.compile` traces this, so numbers may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from fa_core.backend import OPEN_SIDE, Call
from fa_core.backend.checks import check_flag, finite_float, is_integer

Window = Sequence[int | None]


class SharedKeywords(TypedDict, total=False):
    """For the overloads, which tell a type checker what `return_lse` does."""

    causal: bool
    window: Window | None
    key_range: Tensor | None
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    bias: Tensor | None
    alibi_slopes: Tensor | None
    deterministic: bool
    backend: str | None


class DenseKeywords(SharedKeywords, total=False):
    dropout_p: float


class PackedKeywords(DenseKeywords, total=False):
    max_seqlen_q: int | Tensor | None
    max_seqlen_k: int | Tensor | None


class CacheKeywords(SharedKeywords, total=False):
    k: Tensor | None
    v: Tensor | None
    page_table: Tensor | None
    cu_seqlens_q: Tensor | None
    num_splits: int | None


def make_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    window: Window | None,
    scale: float | None,
    softcap: float | None,
    deterministic: bool,
    backend: str | None,
    dropout_p: float = 0,
    num_splits: int | None = None,
    **tensors: Any,
) -> Call:
    """Check all but the tensors, which have the names that they have in `Call`."""
    check_flag("causal", causal)
    check_flag("deterministic", deterministic)
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend must be a string or None, got {type(backend).__name__}")
    left, right = (OPEN_SIDE, OPEN_SIDE) if window is None else _window_sides(window)
    return Call(
        q,
        k,
        v,
        scale=None if scale is None else finite_float("scale", scale),
        window_left=left,
        window_right=0 if causal else right,
        deterministic=True if deterministic else torch.are_deterministic_algorithms_enabled(),
        backend=backend,
        num_splits=0 if num_splits is None else _splits(num_splits),
        softcap=0.0 if softcap is None else _softcap(softcap),
        dropout_p=_dropout_probability(dropout_p),
        **tensors,
    )


def _softcap(value: object) -> float:
    softcap = finite_float("softcap", value)
    if softcap <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    return softcap


def _window_sides(window: object) -> tuple[int, int]:
    if not isinstance(window, (tuple, list)):
        raise TypeError(f"window must be a pair (left, right) or None, got {type(window).__name__}")
    if len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), got {len(window)} values")
    return _window_side(window[0]), _window_side(window[1])


def _window_side(side: Any) -> int:
    if side is None:
        return OPEN_SIDE
    if not is_integer(side):
        raise TypeError(f"window must hold integers or None, got {type(side).__name__}")
    size: int = torch.sym_int(side)
    return size if 0 <= size < OPEN_SIDE else OPEN_SIDE


def _dropout_probability(dropout_p: Any) -> float:
    # The default is an int: under `dynamic=True`, reading a float makes Dynamo trace twice.
    if type(dropout_p) is int and dropout_p == 0:
        return 0.0
    probability = 0.0 if dropout_p is None else finite_float("dropout_p", dropout_p)
    if not 0 <= probability < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {probability}")
    return probability


def _splits(num_splits: Any) -> int:
    if not is_integer(num_splits):
        raise TypeError(f"num_splits must be an integer or None, got {type(num_splits).__name__}")
    splits: int = torch.sym_int(num_splits)
    if splits < 1:
        raise ValueError(f"num_splits must be at least 1, or None to leave it open, got {splits}")
    return splits if splits < OPEN_SIDE else OPEN_SIDE
