"""The ring as a pair of ops, so that a compiler leaves its schedule alone.

Traced step by step, the graph would differ from rank to rank and grow with their number. The
backward's transfers would also pass for repeats of the forward's, and every shard would be kept.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fa_core.backend import Call, Gradients, Results, import_hook
from fa_core.backend.collectives import Group
from fa_core.backend.sharding import Layout
from fa_core.distributed import ring
from fa_core.distributed.blocks import Outputs
from fa_core.ops import legacy
from fa_core.ops.library import DifferentiableOp

_LAYOUT = ("str group", "int rank", "int size", "bool zigzag")


def attend(call: Call, layout: Layout) -> tuple[Tensor, Tensor]:
    return _ring.run(call, *layout.group, layout.zigzag)


def _layout(group: str, rank: int, size: int, zigzag: bool) -> Layout:
    return Layout(Group(group, rank, size), zigzag)


def _forward(call: Call, *layout: Any) -> Results:
    return Results(*ring.forward(call, _layout(*layout)))


def _backward(call: Call, results: Results, dout: Tensor, dlse: Any, *layout: Any) -> Gradients:
    outputs = Outputs(results.out, results.lse, dout, dlse)
    return Gradients(*ring.backward(call, _layout(*layout), outputs))


_ring = DifferentiableOp("ring_attend", _forward, _backward, _LAYOUT)
legacy.define_pair(
    "ring", ", ".join((legacy.INPUTS, *_LAYOUT)), _ring, "group", "rank", "size", "zigzag"
)
import_hook.import_after(import_hook.FLOP_COUNTER, "fa_core.distributed.flops")
