"""A covering set of variants on both targets: every tile shape, and every switch both ways."""

import itertools
import re

import pytest
import torch

from fa_core.backend import Device, Problem
from fa_sm100 import backend
from fa_sm100.tiles import backward_variant, forward_variant

from ..machine_code import assert_unmasked_steps_skip_the_mask, machine_code

ALL = dict.fromkeys(("packed", "key_range", "softcap", "sinks", "deterministic"), True)
ON_BOTH_TARGETS = [
    Problem.of(torch.bfloat16, 104, 104, backward=True),
    Problem.of(torch.float16, 1, 1, backward=True, **ALL),
    Problem.of(torch.bfloat16, 256, 256, backward=True, **ALL),
]
OTHER_TILES = [
    Problem.of(torch.bfloat16, dim, dim_v, backward=True)
    for dim, dim_v in ((192, 128), (192, 192), (128, 256), (192, 256))
]
KERNELS = [
    kernel
    for capability, problems in (
        ((10, 0), ON_BOTH_TARGETS + OTHER_TILES),
        ((10, 3), ON_BOTH_TARGETS),
    )
    for problem in problems
    for kernel in backend.plan(problem, Device("cuda", capability)).kernels()
    if not kernel.name.startswith("kvcache")
]


def test_the_set_covers_every_tile_shape():
    def shapes(problems):
        chosen = [(forward_variant(x), backward_variant(x)) for x in problems]
        return {(f.rows, f.keys) for f, _ in chosen}, {(b.rows, b.two_passes) for _, b in chosen}

    dims = itertools.product(range(64, 257, 64), repeat=2)
    assert shapes(ON_BOTH_TARGETS + OTHER_TILES) == shapes(Problem.of(torch.half, *d) for d in dims)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_machine_code(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    code = machine_code(kernel)
    assert f".target {kernel.arch}" in code.ptx
    main = code.function("attention_")
    for name, function in code.functions.items():
        # With 640 threads registers are scarce, and a warp may spill an address or two.
        assert function.stack_bytes <= (16 if "attention_forward" in name else 0), f"{name} spills"
    assert main.static_shared_bytes <= 1024  # the driver's own

    assert "tcgen05.mma" in code.ptx
    assert set(re.findall(r"cta_group::(\d)", code.ptx)) == {"1"}
    assert code.ptx.count("tcgen05.alloc") == code.ptx.count("tcgen05.dealloc") == 1
    for opcode in ("UTCHMMA", "UTCBAR", "LDTM", "STTM", "UTMALDG"):
        assert main.count(opcode) > 0, opcode
    assert main.count("HMMA") == 0
    assert_unmasked_steps_skip_the_mask(main)
    if kernel.name.startswith("forward"):
        assert main.count("FADD2") >= kernel.variant.keys // 4 - 1  # a thread's pairs, summed
        assert main.count("FFMA2") >= kernel.variant.keys // 4
        features = kernel.variant.features
        pays = kernel.arch == "sm_100a" and features.head_dim + features.head_dim_v <= 256
        assert ("max.NaN" in code.ptx) == pays  # the polynomial's clamp
        assert main.count("USETMAXREG") == 2
        # Registers that the launch did not get would never come, and the block would hang.
        producer_registers, consumer_registers = kernel.variant.registers
        warpgroups = 2 * kernel.variant.tiles
        assert (
            producer_registers + warpgroups * consumer_registers
            <= (1 + warpgroups) * main.registers
        )
    else:
        assert main.count("FADD2") >= kernel.variant.rows // 4
        assert main.count("UBLKRED") > 0 and main.count("REDG") == 0
        assert main.count("USETMAXREG") == 3
        producer_registers, score_registers, dq_registers = kernel.variant.registers
        assert producer_registers + 2 * score_registers + dq_registers <= 4 * main.registers
