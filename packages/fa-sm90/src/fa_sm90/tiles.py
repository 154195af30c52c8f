"""Tile shapes, tuned offline with benchmarks/sweep_tiles.py."""

from __future__ import annotations

from fa_core.backend import Problem
from fa_core.kernels.features import Features
from fa_core.kernels.shared_memory import panel_count
from fa_sm90.variants import BackwardVariant, ForwardVariant


def forward_variant(problem: Problem) -> ForwardVariant:
    features = Features.of(problem)
    panels = panel_count(max(features.head_dim, features.head_dim_v))
    rows, keys = {1: (192, 128), 2: (128, 128), 3: (128, 112), 4: (128, 80)}[panels]
    return ForwardVariant(features, rows, keys, q_stages=2 if panels <= 2 else 1)


def backward_variant(problem: Problem) -> BackwardVariant:
    features = Features.of(problem)
    panels = panel_count(max(features.head_dim, features.head_dim_v))
    rows, keys = {1: (128, 128), 2: (64, 128), 3: (64, 64), 4: (64, 64)}[panels]
    return BackwardVariant(features, rows, keys, problem.deterministic, dout_stages=1 if panels == 4 else 2,
      knobs=("late_dv",) if panels == 1 else ())
