"""Tile shapes, tuned offline with benchmarks/sweep_tiles.py.

Tables are indexed by head dim in panels of 64 columns.
"""

from __future__ import annotations

from typing import Any

from fa_core.backend import Problem
from fa_core.kernels.features import Features
from fa_core.kernels.shared_memory import panel_count
from fa_sm90.variants import SHARED_MEMORY_LIMIT, BackwardVariant, ForwardVariant

_FORWARD: dict[int, dict[str, Any]] = {
    1: {"rows": 192, "keys": 128, "stages": 4, "q_stages": 2},
    2: {"rows": 192, "keys": 64, "stages": 4, "q_stages": 2},
    3: {"rows": 128, "keys": 112},
    4: {"rows": 128, "keys": 80},
}
_FORWARD_BY_PAIR: dict[tuple[int, int], dict[str, Any]] = {(3, 2): {"rows": 128, "keys": 128}}

_BACKWARD = {1: (128, 128), 2: (64, 128), 3: (64, 64), 4: (64, 64)}
# The derivative of the cap takes registers of its own.
_SOFTCAP_BACKWARD = {**_BACKWARD, 1: (96, 128), 2: (48, 128)}

# Not tuned: small enough to leave registers for a bias, ALiBi and dropout.
_MODIFIED_FORWARD: dict[str, Any] = {"rows": 128, "keys": 64}
_MODIFIED_BACKWARD = {1: (64, 128), 2: (32, 128), 3: (32, 64), 4: (32, 64)}


def forward_variant(problem: Problem) -> ForwardVariant:
    features = Features.of(problem)
    if features.modified:
        return ForwardVariant(features, **_MODIFIED_FORWARD)
    panels = panel_count(features.head_dim), panel_count(features.head_dim_v)
    return ForwardVariant(features, **_FORWARD_BY_PAIR.get(panels, _FORWARD[max(panels)]))


def backward_variant(problem: Problem) -> BackwardVariant:
    features = Features.of(problem)
    table = _SOFTCAP_BACKWARD if features.softcap else _BACKWARD
    table = _MODIFIED_BACKWARD if features.modified else table
    rows, keys = table[panel_count(max(features.head_dim, features.head_dim_v))]
    # With three panels, a second buffer of dQ is worth more than one of dout. Four leave no room.
    dq_stages = 2 if panel_count(features.head_dim) == 3 else 1
    candidates = (
        BackwardVariant(features, rows, keys, problem.deterministic, dout_stages=dout, dq_stages=dq)
        for dq in range(dq_stages, 0, -1)
        for dout in (2, 1)
    )
    return next(variant for variant in candidates if variant.memory.size <= SHARED_MEMORY_LIMIT)
