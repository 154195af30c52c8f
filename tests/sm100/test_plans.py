import itertools

import pytest
import torch

from fa_core import dispatch
from fa_core.backend import Device, Problem
from fa_sm100 import backend
from fa_sm100.tiles import backward_variant, forward_variant

B200, B300 = Device("cuda", (10, 0)), Device("cuda", (10, 3))
DIMS = (1, *range(8, 257, 8))


def test_every_accepted_pair_of_head_dims_fits_both_memories():
    for dim, dim_v, alibi in itertools.product(DIMS, DIMS, (False, True)):
        problem = Problem.of(torch.float16, dim, dim_v, alibi=alibi, backward=True)
        assert backend.decline(problem, B200) is None
        for kernel in backend.plan(problem, B200).kernels()[:2]:
            memory = kernel.variant.memory
            assert memory.size <= 227 * 1024, kernel.name
            assert kernel.variant.columns.size <= 512, kernel.name
            for name in memory.rings.keys() & {"q", "k", "v", "dout", "dscores"}:
                assert memory.buffers[name] % 1024 == memory.rings[name][1] % 1024 == 0


@pytest.mark.parametrize(("dim", "buffers"), [(64, 2), (128, 1)])
def test_each_tile_has_its_own_scores_if_they_fit(dim, buffers):
    columns = forward_variant(Problem.of(torch.bfloat16, dim, dim)).columns
    assert sum(name.startswith("scores") for name in columns.starts) == buffers


@pytest.mark.parametrize(
    ("dim", "dim_v", "rows", "two_passes"),
    [(64, 64, 128, False), (128, 128, 128, False), (192, 128, 64, False), (256, 256, 32, True)],
)
def test_the_backwards_steps(dim, dim_v, rows, two_passes):
    variant = backward_variant(Problem.of(torch.bfloat16, dim, dim_v, backward=True))
    assert (variant.rows, variant.two_passes) == (rows, two_passes)


@pytest.mark.parametrize(
    ("problem", "device", "cause"),
    [
        (Problem.of(torch.float32, 64, 64), B200, "float32"),
        (Problem.of(torch.bfloat16, 64, 264), B200, "264, but must be from 1 to 256"),
        (Problem.of(torch.bfloat16, 64, 64), Device("cuda", (9, 0)), "capability 9.0"),
        (Problem.of(torch.bfloat16, 64, 64), Device("cuda", (12, 0)), "capability 12.0"),
        (Problem.of(torch.bfloat16, 64, 64), Device("cpu"), "cpu"),
    ],
)
def test_refusals_name_their_cause(problem, device, cause):
    assert cause in dispatch.choose(problem, device, "sm100").refusals["sm100"]


def test_a_self_test_precedes_its_use():
    assert not backend.is_proven(Problem.of(torch.bfloat16, 128, 128), B200)
