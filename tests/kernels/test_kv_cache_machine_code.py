"""The kernels of a KV cache: every tile, switch, source and dtype, on each backend's targets."""

import pytest
import torch

import fa_sm90
import fa_sm100
import fa_sm120
from fa_core.backend import Device, Problem

from ..machine_code import machine_code
from ..sm120.test_machine_code import NOT_BEFORE_SM90

ALL = dict.fromkeys(("packed", "paged", "key_range", "softcap", "sinks"), True)
FP8_KV = {"fp8_kv": True, "paged": True}
FP8_QKV = {**FP8_KV, "fp8_q": True}


def on_cache(dtype, dim, dim_v, **features):
    return Problem.of(dtype, dim, dim_v, kv_cache=True, **features)


CASES = [
    (fa_sm90, (9, 0), on_cache(torch.bfloat16, 128, 128)),
    (fa_sm90, (9, 0), on_cache(torch.float16, 192, 104, **ALL)),
    (fa_sm90, (9, 0), on_cache(torch.bfloat16, 128, 128, **FP8_KV)),
    (fa_sm90, (9, 0), on_cache(torch.bfloat16, 256, 256, **FP8_QKV)),
    (fa_sm90, (9, 0), Problem.of(torch.float16, 104, 48, packed=True, fp8_kv=True, fp8_q=True)),
    (fa_sm100, (10, 0), on_cache(torch.bfloat16, 128, 128, paged=True)),
    (fa_sm120, (12, 0), on_cache(torch.bfloat16, 256, 256, paged=True)),
    (fa_sm120, (8, 0), on_cache(torch.bfloat16, 1, 1, **ALL)),
    (fa_sm120, (8, 0), on_cache(torch.float16, 64, 64, **FP8_KV)),
]
KERNELS = [
    kernel
    for package, capability, problem in CASES
    for kernel in package.backend.plan(problem, Device("cuda", capability)).kernels()
]


def allowed_spill(kernel):
    features = kernel.variant.features
    if features.fp8_kv and kernel.name.startswith("kvcache"):
        return 96  # it widens its operands in registers
    if features.head_dim < 256:
        return 0
    # As in the portable forward, Q and the output nearly fill the registers.
    is_portable_prefill = kernel.name.startswith("forward") and kernel.arch == "sm_120a"
    return 64 if is_portable_prefill else 32


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_machine_code(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    code, features = machine_code(kernel), kernel.variant.features
    for name, function in code.functions.items():
        allowed = allowed_spill(kernel) if "attention_" in name else 0
        assert function.stack_bytes <= allowed, f"{name} spills"
    main = code.function("attention_")
    assert main.static_shared_bytes <= 1024  # the driver's own
    if kernel.arch == "sm_80":
        assert not [lacking for lacking in NOT_BEFORE_SM90 if lacking in code.ptx]
    if kernel.name.startswith("kvcache"):
        launches = 4 if features.packed else 5  # the planner and the append may be one
        assert len(code.functions) == launches
        assert main.count("HMMA") > 0 and main.count("LDGSTS") > 0
        # A kernel that may start early must wait before it reads.
        assert code.ptx.count("griddepcontrol.wait") == (0 if kernel.arch == "sm_80" else launches)
        return
    products = {"sm_90a": "QGMMA" if features.fp8_q else "HGMMA", "sm_100a": "UTCHMMA"}
    assert main.count(products.get(kernel.arch, "HMMA")) > 0
    gathers = features.kv_source == "scattered" or kernel.arch == "sm_80"
    assert (main.count("LDGSTS") > 0) == gathers
