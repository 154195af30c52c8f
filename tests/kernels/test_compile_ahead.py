"""Kernels that compile in child processes, beside the one that a call compiles itself."""

import logging
import pickle
import sys

import pytest
import torch

import fa_sm90
import fa_sm100
import fa_sm120
from fa_core import dispatch
from fa_core.backend import Device, Kernel, Problem, ahead, compile_ahead
from fa_core.backend import compiler as cache
from fa_core.cli import selftest_cases
from fa_core.dispatch.selftest import Suite

from . import adder
from .adder import Adder, add_to_ten

KERNEL = Kernel(Adder(1), "sm_90a")


@pytest.fixture(autouse=True)
def started(tmp_path, monkeypatch):
    """The kernels for which a process was started, on an empty cache."""
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FA_COMPILE_AHEAD")
    monkeypatch.setattr(cache, "_loaded", {})
    monkeypatch.setattr(adder, "compiled", [])
    kernels, start = [], ahead._start
    monkeypatch.setattr(ahead, "_start", lambda x, lock: kernels.append(x) or start(x, lock))
    return kernels


def test_one_child_compiles_and_the_launcher_waits_for_it(started):
    for _ in range(2):  # as two ranks would
        compile_ahead([KERNEL])
    assert add_to_ten(1) == 11
    compile_ahead([KERNEL])
    assert (started, adder.compiled) == ([KERNEL], [])


@pytest.mark.parametrize("python", ["false", "/no/such/python"], ids=["fails", "cannot start"])
def test_without_the_childs_result_the_launcher_compiles(monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    compile_ahead([KERNEL])
    assert add_to_ten(1) == 11
    assert adder.compiled == [Adder(1)]


def test_the_variable_starts_no_child(started, monkeypatch):
    monkeypatch.setenv("FA_COMPILE_AHEAD", "0")
    compile_ahead([KERNEL])
    assert not started


def test_nor_does_a_cache_that_others_can_write_to(started):
    directory = KERNEL._entry().path.parent
    directory.mkdir(parents=True)
    directory.chmod(0o777)
    compile_ahead([KERNEL])
    assert not started


@pytest.mark.parametrize(
    ("package", "capability"), [(fa_sm90, (9, 0)), (fa_sm100, (10, 0)), (fa_sm120, (8, 0))]
)
@pytest.mark.parametrize("feature", ["backward", "paged", "softcap"])
def test_a_plan_starts_all_its_other_kernels_before_the_first(
    monkeypatch, package, capability, feature
):
    events = []
    monkeypatch.setattr(ahead, "_start", lambda x, _: events.append(pickle.loads(pickle.dumps(x))))
    monkeypatch.setattr(Kernel, "launcher", lambda kernel: events.append(kernel))
    problem = Problem.of(torch.bfloat16, 64, 64, kv_cache=feature == "paged", **{feature: True})
    plan = package.backend.plan(problem, Device("cuda", capability))
    _ = plan.load(plan.variant) if feature == "paged" else plan._forward
    first, *others = plan.kernels()
    assert others and events == [*others, first]


@pytest.mark.parametrize(("long", "level"), [(1000, logging.INFO), (0, logging.WARNING)])
def test_only_a_long_wait_is_a_warning(monkeypatch, caplog, long, level):
    monkeypatch.setattr(cache, "_LONG_WAIT", long)
    with caplog.at_level(logging.INFO, "fa_core.compiler"):
        for _ in range(2):  # the second time from disk, in silence
            cache._loaded.clear()
            add_to_ten(1)
    ours = [x for x in caplog.records if x.name == "fa_core.compiler"]
    assert [x.levelno for x in ours] == [logging.INFO, level]
    assert all("adder-sm_90a" in x.getMessage() for x in ours)


@pytest.mark.parametrize("suite", Suite)
def test_a_self_test_starts_the_kernels_of_all_its_cases(monkeypatch, suite):
    target, ahead_of_time, needed = Device("cuda", (12, 0)), [], []

    def plan_only(problem, device, forced):
        needed.extend(dispatch.plan(problem, target, forced).kernels())
        raise InterruptedError

    def check_each(cases, check, device):
        for case in cases:
            with pytest.raises(InterruptedError):
                list(check(case))

    monkeypatch.setattr(Device, "of", lambda device: target)
    monkeypatch.setattr(dispatch, "cached_plan", plan_only)
    monkeypatch.setattr(selftest_cases, "compile_ahead", ahead_of_time.extend)
    monkeypatch.setattr(selftest_cases.judging, "run_cases", check_each)
    selftest_cases.main("sm120", "cpu", suite.value)
    assert ahead_of_time and ahead_of_time == list(dict.fromkeys(needed))[1:]
