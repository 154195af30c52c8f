"""The portable kernels' tiles, from best to smallest. They are chosen to fit, and not tuned."""

from __future__ import annotations

from dataclasses import replace

from fa_core.backend import Device, Problem

from ..attention.features import Features
from ..decode.plan import kv_source
from .variants import SHARED_MEMORY_LIMIT, GradientKernel, WideBackwardVariant, WideForwardVariant

_FORWARD = ((32, 3), (32, 2), (16, 2))  # keys and stages
_BACKWARD_STAGES = (4, 3, 2)


def forward_features(problem: Problem) -> Features:
    return replace(backward_features(problem), kv_source=kv_source(problem))


def forward_variant(problem: Problem, device: Device) -> WideForwardVariant:
    shared = (forward_features(problem), device.capability >= (9, 0), False)
    variants = (WideForwardVariant(*shared, *tile) for tile in _FORWARD)
    return next(x for x in variants if x.memory.size <= SHARED_MEMORY_LIMIT)


def backward_variant(problem: Problem, device: Device) -> WideBackwardVariant:
    def first_fit(keeps_keys: bool) -> GradientKernel:
        shared = (backward_features(problem), keeps_keys, 2 if device.capability >= (9, 0) else 1)
        kernels = (GradientKernel(*shared, stages) for stages in _BACKWARD_STAGES)
        return next(x for x in kernels if x.memory.size <= SHARED_MEMORY_LIMIT)

    return WideBackwardVariant(first_fit(keeps_keys=False), first_fit(keeps_keys=True))


def backward_features(problem: Problem) -> Features:
    own = {name: problem.has(name) for name in ("latent", "key_indices")}
    return replace(Features.as_given(problem), **own)  # type: ignore[arg-type]
