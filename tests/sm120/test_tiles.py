import itertools
from dataclasses import astuple, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fa_core import dispatch
from fa_core.backend import Device, Problem
from fa_sm120 import backend, tiles
from fa_sm120.variants import WARPS

BUDGET = 101_376
CAPABILITIES = [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)]
SWITCHES = (
    "alibi",
    "packed",
    "window",
    "key_range",
    "softcap",
    "sinks",
    "deterministic",
    "backward",
)


def assert_fits(problem, device):
    features = problem.features - {"backward"} | {"kv_cache"}
    kv_cache = backend.plan(replace(problem, features=features), device)
    for kernel in (*backend.plan(problem, device).kernels(), *kv_cache.kernels()):
        memory = kernel.variant.memory
        assert memory.size <= BUDGET, kernel.name
        for name in memory.rings.keys() & {"q", "k", "v", "dout", "dscores"}:
            assert memory.buffers[name] % 1024 == memory.rings[name][1] % 1024 == 0


@settings(derandomize=True, database=None, max_examples=2000, deadline=None)
@given(
    st.builds(
        Problem.of,
        st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
        st.integers(1, 256) | st.integers(577, 600),
        st.integers(1, 256) | st.integers(513, 600),
        **dict.fromkeys(SWITCHES, st.booleans()),
    ),
    st.sampled_from(CAPABILITIES),
)
def test_every_accepted_problem_has_a_plan_within_the_budget(problem, capability):
    device = Device("cuda", capability)
    accepted = backend.decline(problem, device) is None
    is_small = max(problem.head_dim, problem.head_dim_v) <= 256
    assert accepted == (is_small and problem.dtype != torch.float32)
    if accepted:
        assert_fits(problem, device)


def test_every_pair_of_padded_head_dims_fits():
    for dim, dim_v in itertools.product(range(8, 257, 8), repeat=2):
        assert_fits(Problem.of(torch.float16, dim, dim_v, backward=True), Device("cuda", (12, 0)))


@pytest.mark.parametrize("capability", [(8, 0), (12, 0)])
def test_the_warps_can_share_the_gathering_of_pages(capability):
    for dim, dim_v in itertools.product((64, 128, 192, 256), repeat=2):
        problem = Problem.of(torch.float16, dim, dim_v, kv_cache=True, paged=True)
        kernels = backend.plan(problem, Device("cuda", capability)).kernels()
        (gathering,) = (x.variant for x in kernels if "scattered" in x.name)
        assert gathering.keys % (4 * WARPS) == 0


def test_every_config_is_taken_by_some_head_dims():
    taken = set()
    for dim, dim_v in itertools.product((64, 128, 192, 256), repeat=2):
        problem, device = Problem.of(torch.float16, dim, dim_v), Device("cuda", (9, 0))
        plan = backend.plan(problem, device)
        for variant, first in ((plan.forward_variant, 2), (plan.backward_variant, 3)):
            taken.add((max(dim, dim_v) // 64, astuple(variant)[first:]))
    tables = (tiles._TMA_FORWARD, tiles._BACKWARD)
    assert taken == {(n, config) for table in tables for n in table for config in table[n]}


@pytest.mark.parametrize(
    ("dim", "capability", "config"),
    [
        (64, (12, 0), "128x64-tma-3stage"),
        (128, (12, 0), "128x96-tma-2stage"),
        (256, (12, 1), "128x48-tma-2stage"),
        (128, (8, 9), "128x96-cp.async-2stage"),
    ],
)
def test_explain_shows_the_config(dim, capability, config):
    explanation = dispatch.explain(Problem.of(torch.bfloat16, dim, dim), Device("cuda", capability))
    assert explanation.backend == "sm120"
    assert config in explanation.plan


def test_an_older_gpu_is_refused():
    reason = backend.decline(Problem.of(torch.float16, 64, 64), Device("cuda", (7, 5)))
    assert "capability 7.5" in reason


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (12, 0)])
@pytest.mark.parametrize("dim", [128, 512])
def test_a_self_test_precedes_its_use_off_hopper(capability, dim):
    problem, device = Problem.of(torch.bfloat16, dim, dim), Device("cuda", capability)
    assert backend.is_proven(problem, device) == (capability == (9, 0))
    assert backend.may_run_untested(problem, device)
