"""How ops run under `torch.vmap`: as one call on a larger batch if they can, or else in a loop."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import Library
from torch.utils._pytree import tree_leaves, tree_map

from fa_core.backend.schemas import arguments_by_name

__all__ = ["Folding", "register"]

Arguments = dict[str, Any]


class Folding(NamedTuple):
    """The tensor arguments with which samples can join one batch. With any other, the op loops.

    Each result's first axis must be the batch's, but for a placeholder of shape `(0,)`.
    """

    batched: tuple[str, ...]  # their first axis goes by the batch, which is that of the first
    broadcast: Mapping[str, int] = MappingProxyType({})  # each with the rank that it broadcasts to
    shared: Collection[str] = ()  # without a batch axis, so they must be the same for all samples


def register(
    library: Library, op: Any, folding_of: Callable[[Arguments], Folding | None] = lambda _: None
) -> None:
    """`folding_of` takes the op's arguments by name, for their options and not their shapes."""

    def rule(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
        samples = info.batch_size
        if samples == 0:
            raise ValueError(f"vmap over {op.name()} needs at least one sample, got 0")
        arguments = arguments_by_name(op, args, {})
        dims = dict(zip(arguments, in_dims, strict=False))
        mapped = {name for name in dims if any(x is not None for x in tree_leaves(dims[name]))}
        stacked = {
            name: tree_map(lambda x, dim: _stacked(x, dim, samples), arguments[name], dims[name])
            for name in dims
            if any(isinstance(x, Tensor) for x in tree_leaves(arguments[name]))
        }
        folding = folding_of(arguments)
        if folding is not None and _can_fold(folding, stacked, mapped):
            return _fold(op, arguments, stacked, folding, samples), 0
        return _loop(op, arguments, {name: stacked[name] for name in mapped}, samples), 0

    torch.library.register_vmap(op, rule, lib=library)


def _stacked(x: Tensor, dim: int | None, samples: int) -> Tensor:
    return x.expand(samples, *x.shape) if dim is None else x.movedim(dim, 0)


def _can_fold(folding: Folding, stacked: Arguments, mapped: set[str]) -> bool:
    known = {*folding.batched, *folding.broadcast, *(set(folding.shared) - mapped)}
    return stacked.keys() <= known and stacked[folding.batched[0]].ndim > 2


def _fold(op: Any, arguments: Arguments, stacked: Arguments, folding: Folding, samples: int) -> Any:
    batch = stacked[folding.batched[0]].shape[1]
    folded = {}
    for name, x in stacked.items():
        if name in folding.broadcast:
            x = x[(slice(None), *[None] * (1 + folding.broadcast[name] - x.ndim))]
            folded[name] = x.expand(samples, batch, *x.shape[2:]).flatten(0, 1)
        elif name in folding.batched:
            folded[name] = tree_map(_joined, x)
    results = op(*(arguments | folded).values())
    return tree_map(lambda x: x.unflatten(0, (samples, x.shape[0] // samples)), results)


def _joined(x: Tensor) -> Tensor:
    # What a forward saved was contiguous, and its backward may rely on that.
    return (x.contiguous() if x.stride(0) == 0 else x).flatten(0, 1)


def _loop(op: Any, arguments: Arguments, mapped: Arguments, samples: int) -> Any:
    def run(index: int) -> Any:
        return op(*(arguments | tree_map(lambda x: x[index], mapped)).values())

    return tree_map(lambda *parts: torch.stack(parts), *map(run, range(samples)))
