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


@pytest.mark.parametrize("device", [B200, B300], ids=lambda device: device.arch)
def test_every_problem_has_a_route(device):
    switches = ("packed", "window", "key_range", "softcap", "sinks", "deterministic")
    for dim, dim_v, needs_grad, kv_cache, on in itertools.product(
        (1, 104, 128, 136, 256), (64, 128, 256), (False, True), (False, True), (False, True)
    ):
        if needs_grad and kv_cache:
            continue
        options = {"needs_grad": needs_grad, "kv_cache": kv_cache, **dict.fromkeys(switches, on)}
        is_portable = kv_cache or (needs_grad and max(dim, dim_v) > 128)
        choice = dispatch.choose(Problem.of(torch.bfloat16, dim, dim_v, **options), device)
        assert choice.backend == ("sm120" if is_portable else "sm100")


@pytest.mark.parametrize(
    ("problem", "device", "cause"),
    [
        (Problem.of(torch.float32, 64, 64), B200, "float32"),
        (Problem.of(torch.bfloat16, 64, 136, backward=True), B200, "136, but must be at most 128"),
        (Problem.of(torch.bfloat16, 64, 64, kv_cache=True), B200, "KV cache"),
        (Problem.of(torch.bfloat16, 64, 64), Device("cuda", (9, 0)), "capability 9.0"),
        (Problem.of(torch.bfloat16, 64, 64), Device("cuda", (12, 0)), "capability 12.0"),
        (Problem.of(torch.bfloat16, 64, 64), Device("cpu"), "cpu"),
    ],
)
def test_refusals_name_their_cause(problem, device, cause):
    assert cause in backend.decline(problem, device)


def test_a_self_test_precedes_its_use():
    assert not backend.is_proven(Problem.of(torch.bfloat16, 128, 128), B200)
