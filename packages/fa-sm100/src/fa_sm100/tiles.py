"""Tile shapes: the largest that fit. They have not been tuned, for want of the hardware."""

from __future__ import annotations

from fa_core.backend import Problem
from fa_sm100._toolkit.attention.features import Features
from fa_sm100.variants import Overlay, Sm100BackwardVariant, Sm100ForwardVariant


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
    """The most rows come first, since each step reads K and V from shared memory again."""
    features = Features.of(problem)
    # Beside 128 rows of scores there are no registers for modifiers, and a mask's cell has 64.
    sizes = (64, 32) if features.modified or features.block_mask else (128, 64, 32)
    candidates = (
        Sm100BackwardVariant(features, problem.has("deterministic"), rows, *stages, overlay, twice)
        for twice in (False, True)
        for rows in sizes
        for overlay in ([Overlay.NONE] if twice else Overlay)
        for stages in ((3, 2), (2, 2), (2, 1))
    )
    return next(variant for variant in candidates if variant.fits)
