import itertools

import pytest
import torch

from fa_core import dispatch
from fa_core.backend import Device, Problem
from fa_sm100 import backend

B200, B300 = Device("cuda", (10, 0)), Device("cuda", (10, 3))
DIMS = (1, *range(8, 257, 8))


def test_every_accepted_pair_of_head_dims_fits_both_memories():
    for dim, dim_v, alibi in itertools.product(DIMS, DIMS, (False, True)):
        problem = Problem.of(
            torch.float16, dim, dim_v, alibi=alibi, backward=max(dim, dim_v) <= 128
        )
        assert backend.decline(problem, B200) is None
        for kernel in backend.plan(problem, B200).kernels()[: 1 + problem.has("backward")]:
            memory = kernel.variant.memory
            assert memory.size <= 227 * 1024, kernel.name
            assert kernel.variant.columns.size <= 512, kernel.name
            for name in memory.rings.keys() & {"q", "k", "v", "dout", "dscores"}:
                assert memory.buffers[name] % 1024 == memory.rings[name][1] % 1024 == 0


@pytest.mark.parametrize(
    ("problem", "device", "cause"),
    [
        (Problem.of(torch.float32, 64, 64), B200, "float32"),
        (Problem.of(torch.bfloat16, 64, 136, backward=True), B200, "136, but must be at most 128"),
        (Problem.of(torch.bfloat16, 64, 64), Device("cuda", (9, 0)), "capability 9.0"),
        (Problem.of(torch.bfloat16, 64, 64), Device("cuda", (12, 0)), "capability 12.0"),
        (Problem.of(torch.bfloat16, 64, 64), Device("cpu"), "cpu"),
    ],
)
def test_refusals_name_their_cause(problem, device, cause):
    assert cause in dispatch.choose(problem, device, "sm100").refusals["sm100"]


def test_a_self_test_precedes_its_use():
    assert not backend.is_proven(Problem.of(torch.bfloat16, 128, 128), B200)
