"""The delta rule's kernels compile side by side, at its first use and in its self-test."""

import pkgutil
import runpy
import sys

import pytest
import torch

import fa_core.backend
from fa_core.backend import Device, Kernel
from fa_core.backend.selftest import judging
from fa_linear import host
from fa_linear.delta import kda_launch, launch
from fa_linear.delta.call import DeltaCall
from fa_linear.selftest import FAMILIES

ARCH = "sm_120a"
SUITES = ["delta", "wide-delta", "kda"]


@pytest.fixture
def events(monkeypatch):
    """Each kernel that is started ahead or launched."""
    log = []
    monkeypatch.setattr(host, "arch", lambda device: ARCH)
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(launch, "compile_ahead", lambda x: log.append(("ahead", *x)))
    monkeypatch.setattr(
        host, "launcher", lambda x, _: lambda *_: log.append(("launch", Kernel(x, ARCH)))
    )
    launch._compile_backward_ahead.cache_clear()
    yield log
    launch._compile_backward_ahead.cache_clear()


@pytest.mark.parametrize("suite", SUITES)
def test_a_forward_with_gradients_starts_the_backward_that_its_case_lists(events, suite):
    for case in pkgutil.resolve_name(FAMILIES[suite].cases):
        tensors = {"cu_seqlens": None} | case.tensors()
        call = DeltaCall(**tensors, scale=1.0, normalize_qk=False, return_final_state=False)
        passes = kda_launch if call.is_kda else launch
        forward, backward = case.kernels(ARCH)
        events.clear()
        passes.forward(call)
        call.v.requires_grad_()
        with torch.no_grad():
            saved = passes.forward(call)[2:]
            passes.forward(call)
            passes.backward(call, *saved, call.v, None)
        launched = ("launch", forward)
        assert events == [launched, ("ahead", backward), launched, launched, ("launch", backward)]


@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_starts_all_its_kernels_but_the_first(monkeypatch, suite):
    started, name = [], FAMILIES[suite].cases
    monkeypatch.setattr(fa_core.backend, "compile_ahead", started.extend)
    monkeypatch.setattr(Device, "of", lambda device: Device("cuda", (12, 0)))
    monkeypatch.setattr(judging, "run_cases", lambda *_: 0)
    monkeypatch.setattr(sys, "argv", ["selftest", name, "cuda:0"])
    with pytest.raises(SystemExit):
        runpy.run_module("fa_core.backend.selftest", run_name="__main__")
    assert len(set(started)) == 2 * len(pkgutil.resolve_name(name)) - 1
