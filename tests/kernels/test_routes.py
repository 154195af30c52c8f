"""Which package takes a call when all are installed."""

import itertools

import pytest
import torch

from fa_core import dispatch
from fa_core.backend import Device, Problem

from ..sm100.test_plans import B200, B300
from ..sm120.test_tiles import CAPABILITIES


@pytest.mark.parametrize("device", [B200, B300], ids=lambda device: device.arch)
def test_every_problem_has_a_route(device):
    switches = ("packed", "window", "key_range", "softcap", "sinks", "deterministic")
    for dim, dim_v, needs_grad, kv_cache, on in itertools.product(
        (1, 104, 128, 136, 256), (64, 128, 256), (False, True), (False, True), (False, True)
    ):
        if needs_grad and kv_cache:
            continue
        options = {"backward": needs_grad, "kv_cache": kv_cache, **dict.fromkeys(switches, on)}
        choice = dispatch.choose(Problem.of(torch.bfloat16, dim, dim_v, **options), device)
        assert choice.backend == "sm100"
    assert dispatch.choose(Problem.of(torch.bfloat16, 512, 512), device).backend == "sm120"


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_sm120_ranks_below_a_gpus_own_package(capability):
    choice = dispatch.choose(Problem.of(torch.bfloat16, 128, 128), Device("cuda", capability))
    assert choice.backend == {9: "sm90", 10: "sm100"}.get(capability[0], "sm120")
    assert "sm120" not in choice.refusals
