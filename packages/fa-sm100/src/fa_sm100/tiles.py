"""Tile shapes: the largest that fit. They have not been tuned, for want of the hardware."""

from __future__ import annotations

from fa_core.backend import Problem
from fa_sm100._toolkit.attention.features import Features
from fa_sm100.variants import Sm100BackwardVariant, Sm100ForwardVariant

# Above this, dK and dV leave too little tensor memory for a useful tile of scores.
MAX_BACKWARD_DIM = 128


def forward_variant(problem: Problem) -> Sm100ForwardVariant:
    """Two tiles of queries come first, since they halve the traffic of K and V from L2."""
    features = Features.of(problem)
    sizes = (64,) if features.modified else (128, 64) if features.block_mask else (128, 96, 80, 64)
    candidates = (
        Sm100ForwardVariant(features, rows, keys, stages, q_stages)
        for rows in (256, 128)
        for keys in sizes
        for stages, q_stages in ((4, 2), (3, 1), (2, 1))
    )
    return next(variant for variant in candidates if variant.fits)


def backward_variant(problem: Problem) -> Sm100BackwardVariant:
    return Sm100BackwardVariant(Features.of(problem), problem.has("deterministic"))
