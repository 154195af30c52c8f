"""Bias, ALiBi, dropout and block masks compile into both passes of each kernel backend."""

import pytest
import torch

from fa_core import dispatch
from fa_core.backend import Device, Problem

from ..machine_code import machine_code

EVERY = {"bias": torch.float32, "bias_grad": True, "alibi": True, "dropout": True}
CASES = [
    (
        (9, 0),
        Problem.of(torch.float16, 128, 128, packed=True, softcap=True, backward=True, **EVERY),
    ),
    ((9, 0), Problem.of(torch.bfloat16, 256, 256, softcap=True, backward=True, **EVERY)),
    ((12, 0), Problem.of(torch.bfloat16, 192, 192, backward=True, bias=torch.bool, dropout=True)),
    ((10, 0), Problem.of(torch.bfloat16, 64, 64, backward=True, alibi=True)),
    ((10, 0), Problem.of(torch.bfloat16, 128, 128, backward=True, block_mask=True)),
    ((8, 0), Problem.of(torch.bfloat16, 64, 64, backward=True, block_mask=True)),
    ((8, 0), Problem.of(torch.bfloat16, 64, 64, kv_cache=True, bias=torch.bfloat16, alibi=True)),
]
KERNELS = [
    kernel
    for capability, problem in CASES
    for kernel in dispatch.plan(problem, Device("cuda", capability)).kernels()
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_machine_code(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    code = machine_code(kernel)
    for name, function in code.functions.items():
        assert function.stack_bytes == 0, f"{name} spills"
    if kernel.name.startswith("pack-bias"):
        assert code.function("_pack_kernel").count("VOTE") > 0
        return
    features = kernel.variant.features
    assert (str(0x21F0AAAD) in code.ptx) == features.dropout
    # Before SM90, dQ too is added one float at a time.
    adds_floats = kernel.name.startswith("backward") and (features.dbias or kernel.arch == "sm_80")
    assert ("red.relaxed.gpu.global.add.f32" in code.ptx) == adds_floats
