import dataclasses
import sys

import pytest
import torch

import fa_core as fa
from fa_core import dispatch
from fa_core.backend import Device, Problem

from .helpers import HOPPER, FakeBackend, dense, int32, like_a_gpu_backend, packed, run_python

PROBLEM = Problem.of(torch.bfloat16, 64, 64)


def test_the_highest_priority_that_accepts_is_chosen(install):
    install("low", FakeBackend(1))
    install("middle", FakeBackend(2))
    install("picky", FakeBackend(3, lambda problem, device: "not today"))
    choice = dispatch.choose(PROBLEM, HOPPER)
    assert choice.backend == "middle"
    assert choice.refusals["picky"] == "not today"
    assert dispatch.choose(PROBLEM, HOPPER, "low").backend == "low"


@pytest.mark.parametrize("device", [HOPPER, Device("cuda", (7, 5)), Device("hip"), Device("mps")])
def test_a_gpu_gets_the_reference_only_by_name(install, device):
    with pytest.raises(ValueError, match="backend='reference'"):
        dispatch.plan(PROBLEM, device)
    assert dispatch.choose(PROBLEM, device, "reference").backend == "reference"


def test_the_install_command_is_given_only_where_it_helps(install):
    with pytest.raises(ValueError, match=r"pip install \./packages/fa-core \./packages/fa-sm90"):
        dispatch.plan(PROBLEM, HOPPER)
    assert "sm90" not in dispatch.choose(PROBLEM, Device("cuda", (7, 5))).refusals


def test_the_advice_for_sm100_installs_the_portable_kernels_too(install):
    refusals = dispatch.choose(PROBLEM, Device("cuda", (10, 3))).refusals
    assert "./packages/fa-core ./packages/fa-sm100 ./packages/fa-sm120`" in refusals["sm100"]
    assert "sm100" not in dispatch.choose(PROBLEM, Device("cuda", (12, 0))).refusals


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"dtype": torch.float32}, TypeError, r"torch.float32(.|\n)*one: the dtype must be"),
        ({"dtype": torch.bfloat16, "dim": 264}, ValueError, r"264(.|\n)*one: the head dim must"),
    ],
)
def test_the_error_lists_each_refusal(install, on_hopper, inputs, error, message):
    install("one", FakeBackend(decline=like_a_gpu_backend))
    install("two", FakeBackend(decline=lambda problem, device: "wrong GPU"))
    with pytest.raises(error, match=message) as raised:
        fa.attention(*dense(**inputs))
    assert "two: wrong GPU" in str(raised.value)


def test_a_forced_backend_that_declines_has_no_stand_in(install, spy):
    install("picky", FakeBackend(decline=lambda problem, device: "not today"))
    with pytest.raises(ValueError, match=r"backend='picky' does not accept .*\n  picky: not today"):
        fa.attention(*dense(), backend="picky")


@pytest.mark.parametrize("name", ["sm90", "sm100", "sm120", "flash", ""])
@pytest.mark.parametrize("seq_q", [0, 5])
def test_an_absent_backend_is_an_error(install, name, seq_q):
    with pytest.raises(ValueError, match=f"'reference', got '{name}', which is not installed") as e:
        fa.attention(*dense(seq_q), backend=name)
    assert ("pip install" in str(e.value)) == name.startswith("sm")


@pytest.mark.parametrize("function", [fa.attention, fa.explain])
@pytest.mark.parametrize("backend", [None, "broken"])
def test_a_broken_backend_raises_its_own_exception(install, spy, function, backend):
    install("broken", "import a_missing_dependency")
    for _ in range(2):
        with pytest.raises(ModuleNotFoundError, match="a_missing_dependency"):
            function(*dense(), backend=backend)


def test_cpu_tensors_import_no_backend(install):
    install("idle", "backend = None")
    fa.attention(*dense())
    explanation = fa.explain(*dense())
    assert explanation.backend == "reference"
    assert "CUDA" in explanation.refusals["idle"]
    assert "fake_idle" not in sys.modules


def test_a_cpu_call_loads_neither_the_dsl_nor_cuda():
    code = """
import sys, torch
before = set(sys.modules)
import fa_core
q = torch.ones(1, 2, 1, 4, requires_grad=True)
fa_core.attention(q, q, q).sum().backward()
heavy = ("cutlass", "cuda", "tvm_ffi", "fa_sm90", "torch._dynamo")
print([name for name in heavy if name in set(sys.modules) - before], torch.cuda.is_initialized())
"""
    assert run_python(code) == "[] False\n"


def test_a_backend_without_a_backward_declines_before_the_forward(install, on_hopper):
    fast = install(
        "fast", FakeBackend(2, lambda problem, _: "no" if problem.has("backward") else None)
    )
    full = install("full", FakeBackend(1))
    inputs = dense(requires_grad=True)
    fa.attention(*inputs).sum().backward()
    fa.attention(*dense(), sinks=torch.zeros(4, requires_grad=True)).sum().backward()
    assert (len(fast.forwards), len(full.forwards), len(full.backwards)) == (0, 2, 2)
    with torch.no_grad():
        fa.attention(*inputs)
    assert len(fast.forwards) == 1


def test_sizes_and_numbers_share_a_plan(spy):
    fa.attention(*dense(), causal=True)
    fa.attention(*dense(9, 3, batch=1, heads=6), window=(2, 1), scale=3.0)
    assert spy.problems == [Problem.of(torch.float32, 8, 6, window=True)]


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"window": (None, 4)}, "window"),
        ({"key_range": torch.zeros(2, 5, 2, dtype=torch.int32)}, "key_range"),
        ({"softcap": 5.0}, "softcap"),
        ({"sinks": torch.zeros(4)}, "sinks"),
        ({"deterministic": True}, "deterministic"),
    ],
)
def test_each_option_sets_its_field_of_the_problem(spy, options, field):
    fa.attention(*dense(), **options)
    assert spy.problems == [Problem.of(torch.float32, 8, 6, **{field: True})]


def test_the_global_switch_implies_deterministic(spy):
    torch.use_deterministic_algorithms(True)
    try:
        fa.attention(*dense())
    finally:
        torch.use_deterministic_algorithms(False)
    assert spy.problems[0].has("deterministic")


def test_explain_plans_without_running(install, spy):
    install("picky", FakeBackend(decline=lambda problem, device: "not today"))
    explanation = fa.explain(*packed(), int32(0, 12), int32(0, 14))
    assert (explanation.backend, explanation.plan) == ("spy", "a fake plan")
    assert str(explanation).splitlines()[:2] == ["spy: a fake plan", "  picky declines: not today"]
    assert spy.problems[0].has("packed")
    assert not spy.forwards
    with pytest.raises(dataclasses.FrozenInstanceError):
        explanation.backend = "picky"


def test_explain_does_not_raise_when_nobody_accepts(on_hopper):
    explanation = fa.explain(*dense())
    assert explanation.backend is None
    assert set(explanation.refusals) == {"sm90", "reference"}
    assert str(explanation).startswith("no backend accepts")
