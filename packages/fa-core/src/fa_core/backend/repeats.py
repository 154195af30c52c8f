"""Recognising a call whose tensors are laid out as those of an earlier one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from types import NoneType
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fa_core.backend.watching import PLAIN_TENSORS

__all__ = ["Repeats", "Signature", "signature_of"]

_MOST_KNOWN = 1024  # serving brings a new length or token count with every step
_MOST_ALIKE = 16  # with one key, which are tried in turn
_SCALARS = (bool, int, float, str, tuple)  # a tuple only of integers and Nones, as a window is

Value = TypeVar("Value")
Signature = tuple[Hashable, tuple[Tensor, ...]]  # what is cheap to hash, and the tensors


def signature_of(key: Hashable, arguments: Sequence[Any]) -> Signature | None:
    """None unless they are scalars, Nones and two or more plain tensors. They may be unchecked."""
    pickers = _pickers(*map(type, arguments))
    if pickers is None:
        return None
    tensors_of, scalars_of, tuples = pickers
    for position in tuples:
        if not {int, NoneType}.issuperset(map(type, arguments[position])):
            return None
    given = tensors_of(arguments)
    # The picker stands for the types, by which False is not 0.
    index = [key, tensors_of, scalars_of(arguments), given[0].numel(), given[1].numel()]
    try:
        for x in given:
            if x.is_nested:  # PyTorch's guards would abort the process
                return None
            index.append(x.data_ptr() & 15)
    except RuntimeError:  # it is sparse, or has outlived a transform
        return None
    return tuple(index), given


class Repeats(Generic[Value]):
    """Values by signature. It is bounded, holds no tensor, and may be shared among threads.

    A repeat has an equal key, and equal scalars of the same types. Each of its tensors has the same
    type, shape, strides, dtype, device, address modulo 16, `requires_grad` and dispatch keys.
    Arguments that were one tensor are so again.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[tuple[Callable[..., bool], Value], ...]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def recall(self, signature: Signature) -> Value | None:
        index, tensors = signature
        for matches, value in self._known.get(index, ()):
            if matches(*tensors):
                return value
        return None

    def remember(self, signature: Signature, value: Value) -> None:
        index, tensors = signature
        if self._count >= _MOST_KNOWN:
            self.clear()
        alike = self._known.get(index, ())
        self._known[index] = ((_matcher(tensors), value), *alike[: _MOST_ALIKE - 1])
        self._count += len(alike) < _MOST_ALIKE

    def clear(self) -> None:
        self._known, self._count = {}, 0


@functools.lru_cache(_MOST_KNOWN)
def _pickers(*types: type) -> tuple[Callable[..., Any], Callable[..., Any], list[int]] | None:
    """Of the tensors and of the scalars, and where the tuples are."""
    tensors = [position for position, kind in enumerate(types) if kind in PLAIN_TENSORS]
    scalars = [position for position, kind in enumerate(types) if kind in _SCALARS]
    if len(tensors) < 2 or len(tensors) + len(scalars) + types.count(NoneType) < len(types):
        return None
    tuples = [position for position in scalars if types[position] is tuple]
    return itemgetter(*tensors), itemgetter(*scalars) if scalars else len, tuples


def _matcher(tensors: tuple[Tensor, ...]) -> Callable[..., bool]:
    """Dynamo's guards compare all in one call, in a sixth of Python's time."""
    ids = list(map(id, tensors))
    firsts = list(map(ids.index, ids))
    distinct = sorted(set(firsts))
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(
        *(tensors[x] for x in distinct), dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    if len(distinct) == len(tensors):
        return check
    # The guards refuse one tensor in two places, such as the boundaries of self-attention.
    twins = [(position, first) for position, first in enumerate(firsts) if position != first]

    def matches(*given: Tensor) -> bool:
        for position, first in twins:
            if given[position] is not given[first]:
                return False
        return check(*map(given.__getitem__, distinct))

    return matches
