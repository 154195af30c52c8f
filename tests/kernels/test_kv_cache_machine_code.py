"""The KV-cache kernels: every tile and switch, on the targets of both backends that use them."""

import pytest
import torch

import fa_sm90
import fa_sm120
from fa_core.backend import Device, Problem

from ..machine_code import machine_code
from ..sm120.test_machine_code import NOT_BEFORE_SM90

ALL = dict.fromkeys(("packed", "paged", "key_range", "softcap", "sinks"), True)
CASES = [
    (fa_sm90, (9, 0), Problem.of(torch.bfloat16, 128, 128, kv_cache=True)),
    (fa_sm90, (9, 0), Problem.of(torch.float16, 192, 104, kv_cache=True, **ALL)),
    (fa_sm120, (12, 0), Problem.of(torch.bfloat16, 256, 256, kv_cache=True, paged=True)),
    (fa_sm120, (8, 0), Problem.of(torch.bfloat16, 1, 1, kv_cache=True, **ALL)),
]
KERNELS = [
    kernel
    for package, capability, problem in CASES
    for kernel in package.backend.plan(problem, Device("cuda", capability)).kernels()
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_machine_code(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    code = machine_code(kernel)
    assert len(code.functions) == 4
    for name, function in code.functions.items():
        # At head dim 256, as in the portable forward, Q and the output nearly fill the registers.
        allowed = 32 if kernel.variant.features.head_dim == 256 and "attention_" in name else 0
        assert function.stack_bytes <= allowed, f"{name} spills"
    main = code.function("attention_")
    assert main.static_shared_bytes <= 1024  # the driver's own
    assert main.count("HMMA") > 0
    assert main.count("LDGSTS") > 0
    if kernel.arch == "sm_80":
        assert not [lacking for lacking in NOT_BEFORE_SM90 if lacking in code.ptx]
    else:  # a kernel that may start early must wait before it reads
        assert code.ptx.count("griddepcontrol.wait") == 4
