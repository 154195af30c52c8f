"""The conv, norm and step kernels compile for every target, in 99 KB and without spills."""

import pytest
import torch

from fa_core.backend.compiler import Kernel
from fa_linear.conv.variants import (
    ConvStepsVariant,
    ConvStepVariant,
    ConvVariant,
    ConvVectorStepVariant,
)
from fa_linear.norm.variants import NormVariant
from fa_linear.step.variants import DeltaStepsVariant, DeltaStepVariant

from ..machine_code import machine_code

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHARED_MEMORY_LIMIT = 101_376
ARCHS = ("sm_80", "sm_90a", "sm_100a", "sm_120a")
DIRECTIONS = ("forward", "backward")

ON_EVERY_TARGET = [
    *(ConvVariant.choose(direction, BF16, BF16, 4, "silu") for direction in DIRECTIONS),
    ConvStepVariant(BF16, BF16, BF16, 4, "silu"),
    *NormVariant.choose("forward", BF16, BF16, "silu", 128),
    *NormVariant.choose("backward", BF16, FP32, "silu", 8192),
    DeltaStepVariant.choose((BF16, FP32, BF16), 128, vectorised=True),
    ConvStepsVariant.choose((BF16, BF16, BF16), 4, "silu", vectorised=True),
    DeltaStepsVariant.choose((BF16, FP32, BF16, FP32), 128, True, "values"),
]
ON_ONE_TARGET = [
    ConvVectorStepVariant(BF16, BF16, BF16, 4, "silu", 3, by_token=False),
    ConvVectorStepVariant(FP32, FP16, FP32, 8, None, 8, by_token=True),
    ConvVariant.choose("forward", FP32, FP32, 1, None),
    ConvVariant.choose("backward", FP16, FP32, 8, "silu"),
    *NormVariant.choose("forward", FP32, FP32, "sigmoid", 10_000),
    *NormVariant.choose("backward", FP16, FP32, "sigmoid", 128),
    DeltaStepVariant.choose((FP16, FP16, FP32), 256, vectorised=True),
    DeltaStepVariant.choose((FP32, FP32, FP32), 100, vectorised=False),
    ConvStepsVariant.choose((FP32, BF16, FP32), 1, None, vectorised=False),
    ConvStepsVariant.choose((FP16, FP32, FP32), 8, "silu", vectorised=True),
    DeltaStepsVariant.choose((BF16, BF16, FP32, BF16), 128, False, "keys"),
    DeltaStepsVariant.choose((FP16, FP16, FP16, FP16), 64, True, "values"),
    DeltaStepsVariant.choose((FP32, FP32, FP32, FP32), 256, True, "keys"),
    DeltaStepsVariant.choose((BF16, FP32, FP32, BF16), 100, True, "any"),
]
KERNELS = [
    *(Kernel(variant, arch) for variant in ON_EVERY_TARGET for arch in ARCHS),
    *(Kernel(variant, ARCHS[i % len(ARCHS)]) for i, variant in enumerate(ON_ONE_TARGET)),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_machine_code(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    (function,) = machine_code(kernel).functions.values()
    assert function.stack_bytes == 0, "it spills"
    assert function.static_shared_bytes <= 1024  # the driver's own
    assert kernel.variant.shared_bytes <= SHARED_MEMORY_LIMIT
    if kernel.variant in ON_EVERY_TARGET and not isinstance(kernel.variant, ConvStepVariant):
        wide = {name.partition(".")[0] for name in function.instructions if ".128" in name}
        assert "STG" in wide
        assert ("LDG" if "step" in kernel.name else "LDGSTS") in wide


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_the_norm_covers_every_width_in_99_kb(direction, dtype):
    for width in (*range(1, 600), *range(600, 40_000, 97)):
        for variant in NormVariant.choose(direction, dtype, dtype, "silu", width):
            assert variant.shared_bytes <= SHARED_MEMORY_LIMIT
            assert variant.tuning.stages >= 2
            assert (variant.phase == "whole") == (width <= variant.segment)
