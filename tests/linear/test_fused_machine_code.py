"""Hopper's fused kernels compile, fit, and keep their products in flight."""

import pytest
import torch

from fa_core.backend import Kernel
from fa_linear.delta.kda_launch import kda_variant_for
from fa_linear.delta.launch import variant_for

from ..machine_code import machine_code

ARCH = "sm_90a"
KERNELS = [
    Kernel(variant, ARCH)
    for dtype, packed in ((torch.bfloat16, False), (torch.float16, True))
    for backward in (False, True)
    for variant in (
        variant_for(backward, dtype, 128, 128, packed, ARCH),
        kda_variant_for(backward, dtype, 128, packed, ARCH),
    )
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_machine_code(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    assert kernel.variant.shared_bytes <= 227 * 1024
    for name, function in machine_code(kernel).functions.items():
        # The reverse scan holds a state and a chunk's gradients. Others spill an index or two.
        assert function.stack_bytes <= (128 if "ReverseScan" in name else 32), f"{name} spills"
        assert function.static_shared_bytes <= 1024
        assert function.count("ATOM") + function.count("RED.") + function.count("REDG") == 0
        if "Scan" in name or "combine" in name:
            # It may start while the kernel before still writes.
            before = function.instructions[: function.instructions.index("ACQBULK")]
            assert not [x for x in before if x.startswith(("LDG", "STG", "UTMA", "UBLK"))]
        if "Scan" in name:
            assert function.count("HGMMA") and function.count("UTMALDG")
            assert function.count("WARPGROUP.DEPBAR") <= 8, f"{name} waits after every product"
