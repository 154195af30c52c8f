"""The kernels for wide heads and chosen keys: every tile, switch, source and dtype."""

import pytest
import torch

import fa_sm90
import fa_sm120
from fa_core.backend import Device, Problem

from ..machine_code import machine_code
from ..sm120.test_machine_code import NOT_BEFORE_SM90

ALL = dict.fromkeys(("packed", "key_range", "softcap", "sinks", "backward"), True)
MLA = {"dtype": torch.bfloat16, "head_dim": 576, "head_dim_v": 512, "latent": True}
PAGED = {"kv_cache": True, "paged": True}
CASES = [
    (fa_sm90, (9, 0), Problem.of(torch.bfloat16, 512, 512, backward=True)),
    (fa_sm90, (9, 0), Problem.of(**MLA, **PAGED)),
    (fa_sm90, (9, 0), Problem.of(**MLA, key_indices=True, backward=True)),
    (fa_sm90, (9, 0), Problem.of(torch.float16, 320, 264, torch.bool, **ALL)),
    (fa_sm120, (12, 0), Problem.of(torch.bfloat16, 512, 512, backward=True)),
    (fa_sm120, (12, 0), Problem.of(**MLA, **PAGED, key_indices=True)),
    (fa_sm120, (8, 0), Problem.of(torch.float16, 576, 512, torch.bool, **ALL)),
    (fa_sm120, (8, 0), Problem.of(torch.bfloat16, 37, 200, key_indices=True, **ALL)),
]
KERNELS = [
    kernel
    for package, capability, problem in CASES
    for kernel in package.backend.plan(problem, Device("cuda", capability)).kernels()
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_machine_code(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    code, features = machine_code(kernel), kernel.variant.features
    is_hoppers = "wgmma" in kernel.name
    # At head dim 576, a portable warp's operands and results nearly fill its registers.
    allowed = 32 if features.head_dim > 512 and not is_hoppers else 0
    for name, function in code.functions.items():
        assert function.stack_bytes <= (allowed if "attention_" in name else 0), f"{name} spills"
    if kernel.arch == "sm_80":
        assert not [lacking for lacking in NOT_BEFORE_SM90 if lacking in code.ptx]
    if kernel.name.startswith("wide-backward") and is_hoppers:
        for function in (code.function("wide_weights"), code.function("wide_gradients")):
            assert 0 < 2 * function.count("WARPGROUP.DEPBAR") <= function.count("HGMMA")
        weights, gradients = code.function("wide_weights"), code.function("wide_gradients")
        producer, consumer = kernel.variant.registers
        assert producer + 2 * consumer <= 3 * weights.registers
        assert (gradients.count("UBLKRED") > 0) == features.key_indices
        if features.key_indices:
            assert 2 * sum(kernel.variant.staging_registers) <= 4 * gradients.registers
        else:
            assert producer + 2 * consumer <= 3 * gradients.registers
        return
    if kernel.name.startswith("wide-backward"):
        dq, dk_dv = code.function("wide_dq"), code.function("wide_dk_dv")
        assert 0 < dq.count("HMMA") < dk_dv.count("HMMA")
        assert not dq.count("RED.") + dq.count("REDG")
        assert (dk_dv.count("RED.") + dk_dv.count("REDG") > 0) == features.key_indices
        return
    main = code.function("attention_")
    assert main.count("LDGSTS") > 0
    launches = 4 if features.packed else 5  # the planner and the append may be one
    assert code.ptx.count("griddepcontrol.wait") == (0 if kernel.arch == "sm_80" else launches)
    if is_hoppers:  # short of registers, ptxas would wait after each
        assert 0 < 4 * main.count("WARPGROUP.DEPBAR") <= main.count("HGMMA")
    else:
        assert main.count("HMMA") > 0
