"""The functional collectives in use: all-to-all and all-reduce.

NCCL has both, and so has gloo, for CUDA tensors too. Gloo cannot send those point to point.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives  # registers the ops' fake kernels
from torch import Tensor

__all__ = ["Group", "all_reduce", "resolve"]

_ops = torch.ops._c10d_functional


class Group(NamedTuple):
    """A process group as plain data, which an op can take."""

    name: str
    rank: int
    size: int


def resolve(group: dist.ProcessGroup | None) -> Group:
    if group is None:
        if not dist.is_initialized():
            raise RuntimeError(
                "there is no default process group: call torch.distributed.init_process_group first"
            )
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            "group must be None or a ProcessGroup that includes this rank, such as "
            f"mesh.get_group(name), got {type(group).__name__}"
        )
    return Group(group.group_name, dist.get_rank(group), dist.get_world_size(group))


def all_to_all(parts: Tensor, group: Group) -> Tensor:
    """Send `parts[r]` to rank `r`. In the result, `[r]` is what rank `r` sent here."""
    return _AllToAll.apply(parts, group.name) if parts.numel() else parts


def all_gather(x: Tensor, group: Group) -> Tensor:
    """Every rank's `x`, stacked. Its gradient is the sum of the ranks'."""
    return all_to_all(x.expand(group.size, *x.shape), group)


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """The sum of every rank's `x`. Its gradient is the sum of the ranks'."""
    return _AllReduce.apply(x, group.name) if x.numel() else x


def start_shift(x: Tensor, distance: int, group: Group) -> Tensor:
    """Start sending `x` to the rank `distance` ahead. `wait` gives the one from as far behind."""
    sent, received = [0] * group.size, [0] * group.size
    sent[(group.rank + distance) % group.size] = x.shape[0]
    received[(group.rank - distance) % group.size] = x.shape[0]
    return _ops.all_to_all_single(x.contiguous(), received, sent, group.name)


def wait(arriving: Tensor) -> Tensor:
    return _ops.wait_tensor(arriving)


def _swap(parts: Tensor, group_name: str) -> Tensor:
    one_each = [1] * parts.shape[0]
    return wait(_ops.all_to_all_single(parts.contiguous(), one_each, one_each, group_name))


def _sum(x: Tensor, group_name: str) -> Tensor:
    return wait(_ops.all_reduce(x.contiguous(), "sum", group_name))


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group_name: str) -> Tensor:
        ctx.group_name = group_name
        return _swap(parts, group_name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _swap(gradient, ctx.group_name), None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group_name: str) -> Tensor:
        ctx.group_name = group_name
        return _sum(x, group_name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum(gradient, ctx.group_name), None
