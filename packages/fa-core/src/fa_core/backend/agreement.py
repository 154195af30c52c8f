"""Under `FA_CHECK_INPUTS=1`, finding out whether all ranks were given the same call.

It precedes the other checks. They then pass or fail on all ranks alike, and leave none waiting.
"""

from __future__ import annotations

import json
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fa_core.backend import collectives, sequences
from fa_core.backend.collectives import Group

__all__ = ["agreed"]

# Returns a scalar 1. The first tensor is a shard, with its tokens on axis 1.
_library = torch.library.Library("fa_core", "FRAGMENT")
_library.define(
    "check_agreement(Tensor[] tensors, str names, str options, str group, int rank, int size)"
    " -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_check_agreement = torch.ops.fa_core.check_agreement.default


def agreed(group: Group, function: str, shards: dict[str, Any], **others: Any) -> list[Any]:
    """The values of `shards`, once it is known that the ranks agree on all these arguments."""
    arguments = {**shards, **others}
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    if not tensors or not sequences.checks_are_on():
        return list(shards.values())

    device_type = next(iter(tensors.values())).device.type
    autocast = device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type)
    lines = [f"the function={function}"]
    lines += [f"{name}={_describe(value)}" for name, value in arguments.items()]
    lines += [f"autocast={torch.get_autocast_dtype(device_type) if autocast else 'off'}"]
    detached = [x.detach() for x in tensors.values()]
    one = _check_agreement(detached, " ".join(tensors), "\n".join(lines), *group)
    if not torch.compiler.is_compiling():
        return list(shards.values())
    # A compiler would drop the check, or move it after a collective, if nothing depended on it.
    return [x * one.to(x.dtype) if isinstance(x, Tensor) else x for x in shards.values()]


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        gradient = "with" if value.requires_grad and torch.is_grad_enabled() else "without"
        return f"a tensor {gradient} gradient"
    if isinstance(value, (tuple, list)):
        return "(" + ", ".join([_describe(item) for item in value]) + ")"
    if torch.compiler.is_compiling() and isinstance(value, (int, float)):
        value = guard_scalar(value)
    if value is None or isinstance(value, (str, int, float, Number)):
        return f"{value}".replace("\n", " ")
    return f"a {type(value).__name__}"


def _check(tensors: list[Tensor], names: str, options: str, *group_fields: Any) -> Tensor:
    if sequences.checks_requested(tensors[0]):  # not while a CUDA graph is being captured
        facts = dict(line.split("=", 1) for line in options.split("\n"))
        _check_call(dict(zip(names.split(), tensors, strict=True)), facts, Group(*group_fields))
    return tensors[0].new_ones((), dtype=torch.int32)


def _check_call(named: dict[str, Tensor], facts: dict[str, str], group: Group) -> None:
    first = next(iter(named.values()))
    for name, x in named.items():
        facts[f"the shape of {name}"] = str(tuple(x.shape))
        facts[f"the dtype of {name}"] = str(x.dtype)
        facts[f"the device type of {name}"] = x.device.type
    cu_seqlens = named.get("cu_seqlens")
    packed = cu_seqlens is not None and cu_seqlens.ndim == 1 and first.ndim > 1
    if cu_seqlens is not None and packed:
        facts |= {f"cu_seqlens[{i}]": str(value) for i, value in enumerate(cu_seqlens.tolist())}

    _compare(_gather_facts(facts, first.device, group))
    if packed:
        sequences.check("cu_seqlens", cu_seqlens, first.shape[1] * group.size)


def _gather_facts(facts: dict[str, str], device: torch.device, group: Group) -> list[Any]:
    text = json.dumps(facts).encode()
    lengths = collectives.all_gather(torch.tensor(len(text), device=device), group)
    padded = torch.frombuffer(bytearray(text.ljust(int(lengths.max()))), dtype=torch.uint8)
    return [json.loads(bytes(x)) for x in collectives.all_gather(padded.to(device), group).tolist()]


def _compare(facts_by_rank: list[dict[str, str]]) -> None:
    for subject, expected in facts_by_rank[0].items():
        for rank, facts in enumerate(facts_by_rank):
            if facts.get(subject) != expected:
                raise ValueError(
                    f"all ranks must agree on {subject}, but it is {expected} on rank 0 "
                    f"and {facts.get(subject)} on rank {rank} of the group"
                )


def _fake_check(tensors: list[Tensor], *rest: Any) -> Tensor:
    return tensors[0].new_empty((), dtype=torch.int32)


_library.impl("check_agreement", _check, "CompositeExplicitAutograd")
torch.library.register_fake(_check_agreement, _fake_check, lib=_library)
