"""A covering set of variants on four targets: every tile config, and every switch both ways."""

import itertools

import pytest
import torch

from fa_core.backend import Device, Problem
from fa_sm120 import backend

from ..machine_code import assert_unmasked_steps_skip_the_mask, machine_code

BUDGET = 101_376
RESERVED_BY_DRIVER = 1024  # from SM90 on, the compiler's figure includes it; the budget does not
TARGETS = [(12, 0), (12, 1), (8, 9), (8, 0)]
ALL = dict.fromkeys(("packed", "key_range", "softcap", "sinks", "deterministic"), True)
PROBLEMS = [
    Problem.of(torch.float16, 40, 40, backward=True, **ALL),
    Problem.of(torch.bfloat16, 128, 128, backward=True),
    Problem.of(torch.bfloat16, 192, 192, packed=True, backward=True),
    Problem.of(torch.float16, 8, 136, deterministic=True, backward=True),
    Problem.of(torch.bfloat16, 256, 256, backward=True, **ALL),
]
# ptxas decides for each target whether the mask keeps its branch.
PLAIN = [PROBLEMS[1], Problem.of(torch.bfloat16, 128, 128, kv_cache=True)]
CASES = [
    *itertools.product(TARGETS, PROBLEMS),
    *itertools.product(TARGETS, PLAIN[1:]),
    *itertools.product([(8, 6), (8, 7)], PLAIN),
]
KERNELS = [
    kernel
    for capability, problem in CASES
    for kernel in backend.plan(problem, Device("cuda", capability)).kernels()
]
NOT_ON_CONSUMER_BLACKWELL = ("wgmma", "tcgen05", ".multicast")
NOT_BEFORE_SM90 = (
    *("cp.async.bulk", "mbarrier.try_wait", "elect.sync", "stmatrix", "setmaxnreg"),
    *("griddepcontrol", "fence.proxy.async", "add.v4.f32"),
)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_machine_code(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    code, is_blackwell = machine_code(kernel), kernel.arch.startswith("sm_12")
    assert f".target {kernel.arch}" in code.ptx
    for lacking in NOT_ON_CONSUMER_BLACKWELL + (() if is_blackwell else NOT_BEFORE_SM90):
        assert lacking not in code.ptx
    for name, function in code.functions.items():
        # At head dim 256 the operands and accumulators leave only some 40 registers for the rest.
        allowed = 64 if kernel.variant.features.head_dim == 256 and "attention_" in name else 0
        assert function.stack_bytes <= allowed, f"{name} spills"

    main = code.function("attention_")
    static = main.static_shared_bytes - (RESERVED_BY_DRIVER if is_blackwell else 0)
    assert static == 0
    assert static + kernel.variant.memory.size <= BUDGET
    assert_unmasked_steps_skip_the_mask(main)
    assert main.count("HMMA") > 0
    assert main.count("LDSM") > 0
    by_tma = is_blackwell and kernel.name.startswith("forward")
    assert (main.count("UTMALDG") > 0, main.count("LDGSTS") > 0) == (by_tma, not by_tma)
