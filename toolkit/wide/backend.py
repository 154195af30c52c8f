"""A backend that has the kernels for wide heads and chosen keys too."""

from __future__ import annotations

import torch

from fa_core.backend import Device, Problem

from ..attention.backend import MAX_HEAD_DIM, SERVING_FEATURES, TRAINING_FEATURES, KernelBackend

_LACKING = {
    "block_mask": "a mask",
    "alibi": "alibi_slopes",
    "dropout": "dropout",
    "fp8_kv": "FP8 tensors",
}


def is_wide(problem: Problem) -> bool:
    """Whether it needs those kernels."""
    return problem.has("key_indices") or max(problem.head_dim, problem.head_dim_v) > MAX_HEAD_DIM


class WideBackend(KernelBackend):
    features = TRAINING_FEATURES | SERVING_FEATURES | {"key_indices"}
    max_head_dims = (576, 512)

    def decline(self, problem: Problem, device: Device) -> str | None:
        reason = super().decline(problem, device)
        return _lacking(problem) if reason is None and is_wide(problem) else reason


def _lacking(problem: Problem) -> str | None:
    is_chosen = problem.has("key_indices")
    beside = "beside key_indices" if is_chosen else f"at a head dim above {MAX_HEAD_DIM}"
    for feature, words in _LACKING.items():
        if problem.has(feature):
            return f"no kernel takes {words} {beside}"
    if problem.has("bias") and (is_chosen or problem.bias_dtype != torch.bool):
        return f"no kernel takes a bias {'' if is_chosen else 'that is not boolean '}{beside}"
    if is_chosen and problem.features >= {"backward", "deterministic"}:
        return "the backward of key_indices adds in no fixed order, so it cannot be deterministic"
    return None
