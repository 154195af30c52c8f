import itertools
import subprocess
import sys

import pytest
import torch

from fa_core import dispatch
from fa_core.backend import Device, Problem
from fa_sm90 import backend
from fa_sm90.variants import SHARED_MEMORY_LIMIT

HOPPER = Device("cuda", (9, 0))
TILE_RINGS = ("q", "k", "v", "dout", "dscores")


def test_every_pair_of_head_dims_has_a_plan_that_fits():
    dims = (1, *range(8, 257, 8))
    for dim, dim_v, switch in itertools.product(dims, dims, ("packed", "banded", "alibi")):
        problem = Problem(torch.float16, dim, dim_v, needs_grad=True, **{switch: True})
        assert backend.decline(problem, HOPPER) is None
        for kernel in backend.plan(problem, HOPPER).kernels():
            memory = kernel.variant.memory
            assert memory.size <= SHARED_MEMORY_LIMIT, kernel.name
            for name in memory.rings.keys() & TILE_RINGS:
                assert memory.buffers[name] % 1024 == memory.rings[name][1] % 1024 == 0


@pytest.mark.parametrize(
    ("problem", "device", "cause"),
    [
        (Problem(torch.float32, 64, 64), HOPPER, "float32"),
        (Problem(torch.bfloat16, 264, 64), HOPPER, "q and k is 264"),
        (Problem(torch.bfloat16, 64, 257), HOPPER, "v is 257"),
        (Problem(torch.bfloat16, 64, 64), Device("cuda", (8, 0)), "capability 8.0"),
        (Problem(torch.bfloat16, 64, 64), Device("cuda", (10, 0)), "capability 10.0"),
        (Problem(torch.bfloat16, 64, 64), Device("cpu"), "cpu"),
    ],
)
def test_refusals_name_their_cause(problem, device, cause):
    assert cause in backend.decline(problem, device)


def test_it_is_the_choice_on_hopper():
    problem = Problem(torch.bfloat16, 128, 128, needs_grad=True)
    assert dispatch.choose(problem, HOPPER).backend == "sm90"


def test_planning_does_not_load_the_dsl():
    code = (
        "import sys, torch, fa_sm90; from fa_core.backend import Device, Problem;"
        "fa_sm90.backend.plan(Problem(torch.float16, 64, 64), Device('cuda', (9, 0))).describe();"
        "print('cutlass' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_second_precompile_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    arguments = "-m fa_core precompile --arch sm_90a --head-dim 8 --layout dense --mask full"
    command = [sys.executable, *arguments.split()]
    first = subprocess.check_output([*command, "--ptx-dir", tmp_path / "ptx"], text=True)
    assert first.count("compiled in") == 3  # the third is for few queries
    ptx = {path.name.split("-")[0]: path.read_text() for path in tmp_path.glob("ptx/*.ptx")}
    assert {name for name in ptx if "wgmma" in ptx[name]} == {"forward", "backward"}
    second = subprocess.check_output(command, text=True)
    assert (second.count("cached"), second.count("compiled in")) == (3, 0)
