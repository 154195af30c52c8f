"""A package that is no attention backend, with suites of its own."""

import importlib
import sys
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fa_core.backend.selftest import Comparison, KernelFamily, child
from fa_core.backend.selftest.child import Outcome, Verdict
from fa_core.cli import main

from .helpers import forget

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DEVICE = torch.device("cpu")  # which `on_hopper` takes for a GPU

# Its function asks the gate, as a real one does, so the child must not start a child in turn.
PACKAGE = """
import torch
from fa_core.backend import Device
from fa_core.backend.selftest import Comparison, KernelFamily

FAMILIES = {name: KernelFamily(name, "mine:CASES") for name in ("double", "other")}

def double(x):
    Device.of = lambda device: Device("cuda", (9, 0))
    FAMILIES["double"].require(x.device)
    return 2 * x

CASES = [Comparison("twice x", double, lambda: {"x": torch.randn(9).bfloat16()})]
"""


@pytest.fixture
def families(on_hopper, tmp_path):
    info = tmp_path / "mine-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[fa_core.selftests]\nmine = mine:FAMILIES\n")
    (tmp_path / "mine.py").write_text(PACKAGE)
    forget()
    yield importlib.import_module("mine").FAMILIES
    sys.modules.pop("mine", None)


@pytest.fixture
def give(monkeypatch):
    """`give(outcome)` makes that every verdict, and returns the list of the tests that run."""

    def give(outcome):
        runs = []

        def run(command, device, time_limit):
            runs.append(command)
            return Verdict(outcome, "out of memory\n")

        monkeypatch.setattr(child, "run", run)
        return runs

    return give


def test_the_command_runs_it_ahead(families, give, capsys):
    assert main(["selftest", "--suite", "double", "--time-limit", "60"]) == 0
    report = capsys.readouterr().out
    assert report.endswith("double\n  twice x\n    ok: out 0.0e+00, dx 0.0e+00\nmine passed\n")
    runs = give(Outcome.MISMATCH)
    assert families["double"].works(DEVICE)
    assert not runs


def test_the_command_runs_every_suite_and_fails_with_one(families, give):
    runs = give(Outcome.MISMATCH)
    assert main(["selftest", "--backend", "mine"]) == 1
    assert len(runs) == 2
    runs = give(Outcome.PASSED)
    assert main(["selftest", "--backend", "mine", "--suite", "attention"]) == 1  # nothing to run
    assert main(["selftest"]) == 0
    assert sum("mine:CASES" in command for command in runs) == 2


def test_the_command_reports_a_package_that_does_not_load(families, give, monkeypatch, capsys):
    runs = give(Outcome.PASSED)
    monkeypatch.delattr("mine.FAMILIES")
    assert main(["selftest"]) == 1
    assert runs
    assert "has no attribute 'FAMILIES'" in capsys.readouterr().err


def test_each_family_is_tested_once_for_all_processes(families, give):
    runs = give(Outcome.PASSED)
    for _ in range(2):
        forget()
        assert all(replace(family).works(DEVICE) for family in families.values())
    assert len(runs) == 2


@pytest.mark.parametrize("outcome", [x for x in Outcome if x is not Outcome.PASSED])
def test_a_failure_warns_once_or_raises(families, give, outcome):
    give(outcome)
    family = replace(families["double"], may_run_untested=outcome is not Outcome.COULD_NOT_RUN)
    cause = f"the double kernels of mine, because .* {outcome.value}"
    with pytest.raises(RuntimeError, match=cause):
        family.require(DEVICE)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert not family.works(DEVICE)
        assert not family.works(DEVICE)
    assert len(caught) == 1


@pytest.mark.parametrize("executable", [None, ""])
def test_without_an_interpreter_it_may_run_with_one_warning(families, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    with pytest.warns(RuntimeWarning, match="uses mine untested, .*cannot start") as caught:
        for family in families.values():
            replace(family, may_run_untested=True).require(DEVICE)
    assert len(caught) == 1


def test_a_proven_gpu_and_the_waiver_need_no_test(families, give, monkeypatch):
    runs = give(Outcome.MISMATCH)
    assert replace(families["double"], proven_on=((9, 0),)).works(DEVICE)
    monkeypatch.setenv("FA_SKIP_SELFTEST", "1")
    assert families["double"].works(DEVICE)
    assert not runs


def test_the_cpu_needs_no_test(give):
    runs = give(Outcome.MISMATCH)
    assert KernelFamily("double", "mine:CASES").works(DEVICE)
    assert not runs


def test_asking_runs_no_op_that_a_cuda_graph_could_capture(families, give):
    class NoOps(TorchDispatchMode):
        def __torch_dispatch__(self, op, *rest):
            pytest.fail(f"{op} ran")

    runs = give(Outcome.PASSED)
    with NoOps():
        assert families["double"].works(DEVICE)
    assert runs


def draw():
    return {"x": torch.randn(50), "state": torch.randn(50)}


@pytest.mark.parametrize(
    ("function", "keywords", "wrong"),
    [
        (lambda x, state, off: x * state * (1 + off), {}, ["out", "dx", "dstate"]),
        (lambda x, state, off: x * state + off * (x - x.detach()), {}, ["dx"]),
        (lambda x, state, off: (x, state + off), {"returns": ("out", "last")}, ["last"]),
        (lambda x, state, off: x + 0 * state.add_(off), {"updates": ("state",)}, ["state"]),
    ],
)
def test_a_comparison_names_what_is_wrong(function, keywords, wrong):
    def faulty(x, state):
        return function(x, state, 0.05 * (x.dtype != torch.float64))

    comparison = Comparison("", faulty, draw, **keywords)
    assert [name for name, error in comparison.errors("cpu").items() if error > 0.01] == wrong
    assert not comparison.check("cpu")


def test_an_exact_result_may_not_even_be_rounded():
    comparison = Comparison("", lambda x, state: x * state, draw)
    assert comparison.check("cpu")
    assert not replace(comparison, exact=("out",)).check("cpu")
