"""What `python -m fa_core precompile --linear` and `info` need to know of this package."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch

from fa_core.backend import Device, Kernel, Variant
from fa_linear import checks, selftest
from fa_linear.conv.variants import (
    ConvStepsVariant,
    ConvStepVariant,
    ConvVariant,
    ConvVectorStepVariant,
)
from fa_linear.delta import launch
from fa_linear.delta.kda_launch import check_head_dim, kda_variant_for
from fa_linear.host import CHANNEL_MULTIPLE
from fa_linear.norm.variants import NormVariant
from fa_linear.step.variants import DeltaStepsVariant, DeltaStepVariant

__all__ = ["describe", "layer_kernels"]

_CONV_WIDTH = 4
_FP32 = torch.float32


def layer_kernels(
    target: Device,
    dtype: torch.dtype,
    dk: int,
    dv: int,
    *,
    kda: bool = False,
    packed: Collection[bool] = (False, True),
    backward: bool = True,
) -> list[Kernel]:
    """What a `GatedDeltaNet`, or with `kda` a `KimiDeltaAttention`, launches in this dtype.

    That is with the default conv width and an fp32 pool, in `forward` and in every kind of `step`.
    """
    if refusal := _refusal(target):
        raise ValueError(refusal)
    if max(dk, dv) > checks.MAX_KERNEL_HEAD_DIM:
        raise ValueError(
            f"fa-linear takes head dims of at most {checks.MAX_KERNEL_HEAD_DIM}, got {max(dk, dv)}"
        )
    if kda:
        check_head_dim(dk)
    variants: list[Variant] = []
    for direction in ("forward", "backward")[: 1 + backward]:
        is_backward = direction == "backward"
        for is_packed in packed:
            variants.append(
                kda_variant_for(is_backward, dtype, dv, is_packed, target.arch)
                if kda
                else launch.variant_for(is_backward, dtype, dk, dv, is_packed, target.arch)
            )
        variants.append(ConvVariant.choose(direction, dtype, dtype, _CONV_WIDTH, "silu"))
        gate = "sigmoid" if kda else "silu"
        variants += NormVariant.choose(direction, dtype, dtype, gate, dv)
    variants += _steps(dtype, dk, dv, kda)
    return [Kernel(variant, target.arch) for variant in variants]


def _steps(dtype: torch.dtype, dk: int, dv: int, kda: bool) -> Iterator[Variant]:
    vectorised = dv % 4 == 0
    conv = (dtype, dtype, dtype, _CONV_WIDTH, "silu")
    yield ConvVectorStepVariant(*conv, _CONV_WIDTH - 1, by_token=False)
    if dk % CHANNEL_MULTIPLE or dv % CHANNEL_MULTIPLE:  # the number of heads then decides
        yield ConvStepVariant(*conv)
    yield ConvStepsVariant.choose((dtype, dtype, dtype), _CONV_WIDTH, "silu", vectorised=False)
    if not kda:
        yield DeltaStepVariant.choose((dtype, _FP32, _FP32), dk, vectorised)
    layout = "values" if vectorised else "any"
    yield DeltaStepsVariant.choose((dtype, _FP32, _FP32, _FP32), dk, kda, layout)


def describe(target: Device) -> list[str]:
    """What runs on a GPU, in a few lines."""
    if refusal := _refusal(target):
        return [refusal]
    is_proven = target.capability in selftest.KDA.proven_on
    proviso = "" if is_proven else " if their self-test passes, or else PyTorch"
    return [
        "the delta rule, its step, the conv and the norm: kernels",
        f"KDA and steps of several tokens: kernels{proviso}",
    ]


def _refusal(target: Device) -> str | None:
    if target.type != "cuda" or target.capability < checks.OLDEST_CAPABILITY:
        return f"fa-linear needs compute capability 8.0 or newer, got {target.arch}"
    return None
