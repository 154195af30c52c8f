"""Kernels that compile in child processes, beside the one that a call compiles itself."""

import contextlib
import fcntl
import logging
import os
import pickle
import sys
import time

import pytest
import torch

import fa_sm90
import fa_sm100
import fa_sm120
from fa_core import dispatch
from fa_core.backend import Call, Device, Kernel, Problem, ahead, compile_ahead, load_together
from fa_core.backend import compiler as cache
from fa_core.cli import selftest_cases
from fa_core.dispatch.selftest import Suite

from . import adder
from .adder import Adder, add_to_ten

KERNEL, SECOND, ALTERNATIVE = (Kernel(Adder(amount), "sm_90a") for amount in (1, 2, 3))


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


@pytest.fixture
def slow_python(tmp_path, monkeypatch):
    """A child that does not get past its imports until the test has ended."""
    script = tmp_path / "python"
    script.write_text(f"#!/bin/sh\nwhile [ -e '{script}' ]; do sleep 0.1; done\n")
    script.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(script))
    yield
    script.unlink()


def has_begun(entry):
    with entry.path.with_suffix(".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return entry.is_intact()


def test_one_child_compiles_and_the_launcher_waits_for_it(started):
    for _ in range(2):  # as two ranks would
        compile_ahead([KERNEL])
    while not has_begun(KERNEL._entry()):
        time.sleep(0.02)
    assert add_to_ten(1) == 11
    compile_ahead([KERNEL])
    assert (started, adder.compiled) == ([KERNEL], [])


def test_the_launcher_does_not_wait_for_a_childs_imports(started, slow_python):
    compile_ahead([KERNEL])
    assert add_to_ten(1) == 11
    assert (started, adder.compiled) == ([KERNEL], [Adder(1)])


def test_an_alternative_is_left_to_a_child(started, slow_python):
    for _ in range(2):  # the second finds the first one's child
        launchers = load_together([KERNEL, SECOND], [ALTERNATIVE])
    assert launchers == [KERNEL.launcher(), SECOND.launcher()]
    assert (started, adder.compiled) == ([SECOND, ALTERNATIVE], [Adder(1), Adder(2)])


@pytest.mark.parametrize("obstacle", ["variable", "no python", "cached"])
def test_an_alternative_that_no_child_has_is_loaded_at_once(monkeypatch, obstacle):
    if obstacle == "variable":
        monkeypatch.setenv("FA_COMPILE_AHEAD", "0")
    elif obstacle == "no python":
        monkeypatch.setattr(sys, "executable", "/no/such/python")
    else:
        ALTERNATIVE.ensure_cached()
    assert load_together([KERNEL], [ALTERNATIVE]) == [KERNEL.launcher()]
    assert (cache.loaded_kernel_count(), len(adder.compiled)) == (2, 2)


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


@pytest.fixture
def events(monkeypatch):
    """The kernels that are handed to a child, and those that are waited for."""
    log = []

    def start(kernel, lock):
        held.callback(os.close, os.dup(lock))  # as a child would
        log.append(("child", pickle.loads(pickle.dumps(kernel))))

    monkeypatch.setattr(ahead, "_start", start)
    monkeypatch.setattr(Kernel, "launcher", lambda kernel: log.append(("wait", kernel)))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    with contextlib.ExitStack() as held:
        yield log


def test_without_a_spare_core_an_alternative_starts_last(events, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(2))
    load_together([KERNEL, SECOND], [ALTERNATIVE])
    assert events == [("child", SECOND), ("wait", KERNEL), ("wait", SECOND), ("child", ALTERNATIVE)]


@pytest.mark.parametrize(
    ("package", "capability"), [(fa_sm90, (9, 0)), (fa_sm100, (10, 0)), (fa_sm120, (8, 0))]
)
@pytest.mark.parametrize("feature", ["backward", "paged", "softcap"])
def test_a_plan_starts_all_its_other_kernels_before_the_first(events, package, capability, feature):
    problem = Problem.of(torch.bfloat16, 64, 64, kv_cache=feature == "paged", **{feature: True})
    plan = package.backend.plan(problem, Device("cuda", capability))
    _ = plan.load(plan.variant) if feature == "paged" else plan._launchers
    kernels = plan.kernels()
    needed = [kernels[1], kernels[0]] if feature == "backward" else kernels[:1]
    children = [("child", x) for x in kernels if x != needed[0]]
    assert children and events == children + [("wait", x) for x in needed]


@pytest.mark.parametrize(("rows", "way"), [(384, "dq192x96"), (4608, "summed")])
def test_hoppers_first_step_waits_only_for_the_backward_that_it_takes(
    events, monkeypatch, rows, way
):
    for module in ("plan", "_toolkit.attention.plan"):
        monkeypatch.setattr(f"fa_sm90.{module}.multiprocessors", lambda index: 132)
    problem = Problem.of(torch.bfloat16, 64, 64, backward=True)
    plan = fa_sm90.backend.plan(problem, Device("cuda", (9, 0)))
    q = torch.empty(64, rows, 12, 64, dtype=torch.bfloat16, device="meta")
    plan.launcher_for(Call(q, q, q, 1.0))
    assert {kernel for _, kernel in events} == set(plan.kernels())
    backward, *dq, forward = (kernel.variant for kind, kernel in events if kind == "wait")
    assert backward.name.endswith(way) and forward == plan.forward_variant
    assert dq == [backward.dq_variant] * (way != "summed")


@pytest.mark.parametrize("backward", [False, True])
def test_hoppers_first_small_call_does_not_wait_for_the_tall_forward(events, monkeypatch, backward):
    for module in ("plan", "_toolkit.attention.plan", "_toolkit.decode.few_queries"):
        monkeypatch.setattr(f"fa_sm90.{module}.multiprocessors", lambda index: 132)
    problem = Problem.of(torch.bfloat16, 128, 128, backward=backward)
    plan = fa_sm90.backend.plan(problem, Device("cuda", (9, 0)))
    q = torch.empty(1, 400, 32, 128, dtype=torch.bfloat16, device="meta")
    plan.launcher_for(Call(q, q, q, 1.0))
    assert {kernel for _, kernel in events} == set(plan.kernels())
    waited = [kernel for kind, kernel in events if kind == "wait"]
    assert [x.variant.rows for x in waited if x.name.startswith("forward")] == [64]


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
