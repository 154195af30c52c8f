"""The self-test's suites for attention backends, and which of them covers a problem."""

from __future__ import annotations

import enum

import torch

from fa_core.backend import Problem
from fa_core.backend.selftest.verdicts import Trial
from fa_core.dispatch import registry


class Suite(enum.Enum):
    ATTENTION = "attention"
    MODIFIERS = "modifiers"
    MASKS = "masks"
    KV_CACHE = "kv-cache"
    FP8 = "fp8"
    WIDE = "wide"
    KEY_INDICES = "key-indices"

    @staticmethod
    def covering(problem: Problem) -> Suite:
        if problem.has("key_indices"):
            return Suite.KEY_INDICES
        if max(problem.head_dim, problem.head_dim_v) > 256:
            return Suite.WIDE
        if problem.has("fp8_kv"):
            return Suite.FP8
        if problem.has("kv_cache"):
            return Suite.KV_CACHE
        if problem.has("block_mask") or problem.bias_dtype == torch.bool:
            return Suite.MASKS
        return Suite.MODIFIERS if problem.modified else Suite.ATTENTION


def command(backend: str, suite: Suite) -> tuple[str, ...]:
    return "fa_core.cli.selftest_cases", backend, suite.value


def trial_of(backend: str, suite: Suite) -> Trial:
    """For an installed backend, which this imports."""
    entry = registry.entry_points()[backend]
    registry.load(backend)
    package, version = entry.module.partition(".")[0], entry.dist.version if entry.dist else ""
    return Trial(backend, suite.value, command(backend, suite), package, version)
