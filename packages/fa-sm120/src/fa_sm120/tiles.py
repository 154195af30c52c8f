"""Tile configurations from best to smallest. A plan takes the first that fits.

Tables are indexed by the larger head dim in panels of 64 columns, which registers depend on. They
are tuned offline with benchmarks/sweep_tiles.py.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from fa_core.backend import Device, Problem
from fa_sm120._toolkit.attention.features import Features
from fa_sm120.variants import SHARED_MEMORY_LIMIT, Sm120BackwardVariant, Sm120ForwardVariant

Config = TypeVar("Config", Sm120ForwardVariant, Sm120BackwardVariant)

# keys, stages, blocks on a multiprocessor, interleaves
_TMA_FORWARD = {
    1: [(64, 3, 2, False)],
    2: [(96, 2, 1, True)],
    3: [(64, 3, 1, True), (64, 2, 1, True)],
    4: [(48, 2, 1, False)],
}
# The addresses of cp.async leave too few registers for a second block.
_ASYNC_COPY_FORWARD = {**_TMA_FORWARD, 1: [(128, 3, 1, True)], 4: [(32, 3, 1, False)]}
# A block mask needs keys that suit its cells.
_MASKED_FORWARD = {**_ASYNC_COPY_FORWARD, 2: [(64, 3, 1, True)]}
# rows, keys, the stages of q and of dout, rows at once, keeps K
_BACKWARD = {
    1: [(64, 128, 2, 2, 64, True)],
    2: [(64, 128, 2, 1, 64, False)],
    3: [(32, 64, 2, 2, 32, False)],
    4: [(32, 64, 2, 2, 32, True), (32, 64, 1, 1, 32, True)],
}
# Those would spill with a cap or a block mask, and the second also on Blackwell.
_LEAN_BACKWARD = {1: [(64, 128, 2, 2, 64, False)], 2: [(64, 128, 2, 1, 32, False)]}

# Not tuned: small enough to leave registers for a bias, ALiBi and dropout.
_MODIFIED_FORWARD = {n: [(64 if n <= 2 else 32, 3, 1, False)] for n in _TMA_FORWARD}
_MODIFIED_BACKWARD = {
    1: [(64, 128, 2, 2, 32, False)],
    2: [(64, 128, 1, 1, 16, False)],
    3: [(32, 64, 2, 2, 32, False)],
    4: [(32, 64, 2, 2, 32, False), (32, 64, 1, 1, 32, False)],
}


def has_bulk_instructions(device: Device) -> bool:
    """TMA and atomic additions of vectors came together."""
    return device.capability >= (9, 0)


def forward_variant(problem: Problem, device: Device) -> Sm120ForwardVariant:
    features, tma = Features.of(problem), has_bulk_instructions(device)
    table = _TMA_FORWARD if tma else _ASYNC_COPY_FORWARD
    if problem.has("paged"):  # each warp may have to gather its keys, four at a time
        table = {**table, 4: _ASYNC_COPY_FORWARD[4]}
    table = _MASKED_FORWARD if features.block_mask else table
    configs = (_MODIFIED_FORWARD if features.modified else table)[features.panels]
    return _first_fit(Sm120ForwardVariant(features, tma, *config) for config in configs)


def backward_variant(problem: Problem, device: Device) -> Sm120BackwardVariant:
    features, floats_at_once = Features.of(problem), 4 if has_bulk_instructions(device) else 1
    panels, spills = features.panels, features.softcap or features.block_mask
    configs = (_MODIFIED_BACKWARD if features.modified else _BACKWARD)[panels]
    if not features.modified and (spills or (panels == 2 and device.capability >= (10, 0))):
        configs = _LEAN_BACKWARD.get(panels, configs)
    return _first_fit(
        Sm120BackwardVariant(features, problem.has("deterministic"), floats_at_once, *config)
        for config in configs
    )


def _first_fit(configs: Iterable[Config]) -> Config:
    return next(config for config in configs if config.memory.size <= SHARED_MEMORY_LIMIT)
