"""Running an op on the local parts of DTensors.

A rule spells each tensor's axes: a letter for one along which the work may be split, and a dot for
any other. Where a mesh dimension splits a letter, an input without it is replicated, and a result
without it is a partial sum.

PyTorch's `register_sharding` is not enough here. It has no place for a list of results or a plain
`cu_seqlens`, and a backward could split differently from the forward that saved its inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fa_core.backend.schemas import arguments_by_name

__all__ = ["Arguments", "Rule", "present", "register"]

Arguments = dict[str, Any]
Splits = list[str | None]  # the letter that each mesh dimension splits


class Rule(NamedTuple):
    leaders: dict[str, str]  # the first of these inputs that is sharded on a letter decides
    followers: dict[str, str]
    results: Sequence[str]  # it may go on past the last result


def register(op: Any, rule_for: Callable[[Arguments], Rule], lib: torch.library.Library) -> None:
    def run(cls: Any, func: Any, types: Any, args: Sequence[Any], kwargs: Arguments) -> Any:
        arguments = arguments_by_name(op, args, kwargs)
        with torch.no_grad():
            return _run(op, arguments, rule_for(arguments))

    torch.library.register_torch_dispatch(op, DTensor, run, lib=lib)


def present(arguments: Arguments, axes: dict[str, str]) -> list[str]:
    """The axes of the gradients of those inputs that are not None."""
    return [letters for name, letters in axes.items() if arguments[name] is not None]


def _run(op: Any, arguments: Arguments, rule: Rule) -> Any:
    axes = rule.leaders | rule.followers
    mesh = _mesh({name: arguments[name] for name in axes})
    splits = _choose_splits(arguments, rule, mesh)
    for argument in op._schema.arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            _check_in_place(argument.name, arguments[argument.name], axes[argument.name], splits)
    local = {name: _to_local(arguments[name], axes[name], splits, mesh) for name in axes}
    results = op(*(arguments | local).values())
    if isinstance(results, Tensor):
        return _from_local(results, rule.results[0], splits, mesh)
    pairs = zip(results, rule.results, strict=False)
    return type(results)(_from_local(x, letters, splits, mesh) for x, letters in pairs)


def _mesh(tensors: Arguments) -> DeviceMesh:
    first = next(name for name, x in tensors.items() if isinstance(x, DTensor))
    mesh: DeviceMesh = tensors[first].device_mesh
    for name, x in tensors.items():
        if isinstance(x, DTensor):
            if x.device_mesh != mesh:
                raise ValueError(f"{name} must be on {first}'s mesh, {mesh}, got {x.device_mesh}")
        elif isinstance(x, Tensor) and x.is_floating_point():
            raise TypeError(
                f"{name} must be a DTensor because {first} is one, got a plain tensor; "
                "only integer and boolean tensors may be plain"
            )
    return mesh


def _choose_splits(arguments: Arguments, rule: Rule, mesh: DeviceMesh) -> Splits:
    """Keep each mesh dimension's sharding if all tensors divide evenly by it. Otherwise gather."""
    axes = rule.leaders | rule.followers
    splits: Splits = []
    for mesh_dim in range(mesh.ndim):
        letter = _sharded_letter(arguments, rule.leaders, mesh_dim)
        splits.append(letter)
        if letter is not None and any(
            arguments[name].shape[letters.index(letter)] % _parts(letter, splits, mesh)
            for name, letters in axes.items()
            if letter in letters and isinstance(arguments[name], Tensor)
        ):
            splits[-1] = None
    return splits


def _sharded_letter(arguments: Arguments, leaders: dict[str, str], mesh_dim: int) -> str | None:
    for name, letters in leaders.items():
        if isinstance(arguments[name], DTensor):
            placement = arguments[name].placements[mesh_dim]
            if type(placement) is Shard and letters[placement.dim] != ".":
                return letters[placement.dim]
    return None


def _parts(letter: str, splits: Splits, mesh: DeviceMesh) -> int:
    return math.prod(mesh.size(dim) for dim, split in enumerate(splits) if split == letter)


def _placements(letters: str, splits: Splits, absent: Placement) -> tuple[Placement, ...]:
    def placement(split: str) -> Placement:
        return Shard(letters.index(split)) if split in letters else absent

    return tuple(Replicate() if split is None else placement(split) for split in splits)


def _check_in_place(name: str, x: DTensor, letters: str, splits: Splits) -> None:
    if tuple(x.placements) != _placements(letters, splits, Replicate()):
        axes = [axis for axis, letter in enumerate(letters) if letter != "."]
        raise ValueError(
            f"{name} is updated in place, so it must be replicated, or sharded on axes {axes} in a "
            f"way that divides all inputs evenly, got {x.placements}"
        )


def _to_local(x: Any, letters: str, splits: Splits, mesh: DeviceMesh) -> Any:
    if isinstance(x, list):
        return [_to_local(item, letters, splits, mesh) for item in x]
    if x is None:
        return None
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
    placements = _placements(letters, splits, Replicate())
    if tuple(x.placements) != placements:
        # The op has its own gradient. PyTorch 2.11 fails here on a tensor that requires one.
        x = x.detach().redistribute(mesh, placements)
    return x.to_local()


def _from_local(x: Tensor, letters: str, splits: Splits, mesh: DeviceMesh) -> DTensor:
    sizes = zip(x.shape, letters, strict=True)
    shape = torch.Size(size * _parts(letter, splits, mesh) for size, letter in sizes)
    placements, stride = _placements(letters, splits, Partial()), make_contiguous_strides_for(shape)
    return DTensor.from_local(x, mesh, placements, run_check=False, shape=shape, stride=stride)
