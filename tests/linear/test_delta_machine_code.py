"""A covering set of the delta rule's kernels: every target, head dim, dtype and packing."""

import subprocess
import sys

import pytest
import torch

from fa_linear.delta import launch
from fa_linear.delta.kernels.splits import split_spacing

from ..machine_code import machine_code

CASES = [
    (torch.bfloat16, 128, 256, "sm_90a", False),
    (torch.float16, 256, 256, "sm_90a", True),
    (torch.float16, 64, 256, "sm_90a", True),
    (torch.bfloat16, 64, 256, "sm_80", True),
    (torch.float16, 256, 64, "sm_100a", False),
    (torch.bfloat16, 128, 128, "sm_120a", True),
]
KERNELS = [
    kernel
    for *problem, packed in CASES
    for kernel in launch.kernels(*problem)
    if kernel.variant.packed == packed
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_machine_code(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    code = machine_code(kernel)
    for name, function in code.functions.items():
        # Hopper's own gradient pass trades a few spills for fewer reads.
        is_hoppers = "delta_gradients" in name and kernel.variant.tuning.panel == 128
        assert function.stack_bytes <= (128 if is_hoppers else 0), f"{name} spills"
        assert function.static_shared_bytes <= 1024
        # Results repeat bit for bit because nothing is added atomically.
        assert function.count("ATOM") + function.count("RED.") + function.count("REDG") == 0
    for name in ("summarize", "scan", "gradients" if kernel.variant.backward else "prepare"):
        function = code.function(f"delta_{name}")
        is_hoppers = kernel.variant.tuning.warpgroups and name != "prepare"
        assert function.count("HGMMA" if is_hoppers else "HMMA") > 0
        assert function.count("UTMALDG" if is_hoppers and name != "gradients" else "LDGSTS") > 0
        # Where ptxas cannot keep products in flight, it quietly waits after each one.
        assert function.count("WARPGROUP.DEPBAR") <= 8


@pytest.mark.parametrize("dk", [1, 64, 100, 128, 129, 256])
@pytest.mark.parametrize("dv", [1, 128, 256])
@pytest.mark.parametrize(("arch", "limit"), [("sm_120a", 101_376), ("sm_90a", 227 * 1024)])
def test_every_variant_fits_shared_memory(dk, dv, arch, limit):
    for kernel in launch.kernels(torch.bfloat16, dk, dv, arch):
        assert kernel.variant.dk >= dk and kernel.variant.dv >= dv
        assert kernel.variant.shared_bytes <= limit


@pytest.mark.parametrize(
    ("batch", "chunks", "v_heads", "is_split"),
    [(1, 512, 8, True), (1, 16, 1, False), (8, 512, 32, False), (11_000, 11_000, 6, False)],
)
def test_only_long_sequences_with_few_heads_are_split(batch, chunks, v_heads, is_split):
    variant = launch.kernels(torch.bfloat16, 128, 256, "sm_90a")[0].variant
    assert (
        split_spacing(variant, chunks, batch, v_heads, multiprocessors=132) < chunks
    ) == is_split


def test_importing_the_launcher_does_not_load_the_dsl():
    script = "import sys, fa_linear.delta.launch; sys.exit('cutlass' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
