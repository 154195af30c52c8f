"""A covering set of variants: every entry of the tile tables, and every switch both ways."""

import pytest
import torch

from fa_core.backend import Device, Problem
from fa_sm90 import backend

from ..machine_code import machine_code

HOPPER = Device("cuda", (9, 0))
ALL = dict.fromkeys(("packed", "window", "key_range", "softcap", "sinks", "deterministic"), True)
PROBLEMS = [
    *(Problem.of(torch.bfloat16, dim, dim, backward=True) for dim in (64, 128, 192, 256)),
    *(Problem.of(torch.float16, dim, dim, backward=True, **ALL) for dim in (64, 128, 192, 256)),
    *(Problem.of(torch.bfloat16, dim, dim, softcap=True, backward=True) for dim in (64, 128)),
    *(
        Problem.of(torch.bfloat16, dim, dim, block_mask=True, backward=True)
        for dim in (64, 128, 256)
    ),
    *(Problem.of(torch.bfloat16, dim, dim, torch.bool, backward=True) for dim in (64, 128)),
    Problem.of(torch.bfloat16, 64, 64, alibi=True, backward=True),
    Problem.of(torch.bfloat16, 64, 64, dropout=True),
    Problem.of(torch.bfloat16, 1, 1, packed=True, backward=True),
    Problem.of(torch.bfloat16, 104, 104, window=True, backward=True),
    Problem.of(torch.bfloat16, 128, 128, packed=True, key_range=True, backward=True),
    Problem.of(torch.bfloat16, 192, 128, window=True, deterministic=True, backward=True),
    Problem.of(torch.bfloat16, 64, 256, key_range=True, backward=True),
    Problem.of(torch.bfloat16, 256, 40, sinks=True, backward=True),
]
KERNELS = [
    kernel
    for problem in PROBLEMS
    for kernel in backend.plan(problem, HOPPER).kernels()
    if not kernel.name.startswith("pack-bias")
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_machine_code(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    code = machine_code(kernel)
    for name, function in code.functions.items():
        assert function.stack_bytes == 0, f"{name} spills"
    (main,) = (function for function in code.functions.values() if function.count("HGMMA"))
    # The driver's own kilobyte is all that lies outside the variant's map.
    assert main.static_shared_bytes <= 1024
    assert kernel.variant.memory.size <= 227 * 1024

    # A warp redoes its own scores in the rare step where they outgrow the softmax's row_max.
    is_forward = kernel.name.startswith("forward")
    assert main.count("HMMA") == (kernel.variant.keys // 8 if is_forward else 0)
    assert main.count("UTMALDG") > 0
    assert main.count("USETMAXREG") == 2
    sums_dq = kernel.name.startswith("backward") and kernel.variant.sums_dq
    assert (main.count("UBLKRED") > 0) == sums_dq
    # The source has up to 9 waits. Short of registers, ptxas adds one after every wgmma.
    assert main.count("WARPGROUP.DEPBAR") <= 10
    assert main.count("WARPGROUP.DEPBAR") < main.count("HGMMA")
