"""fa-linear's suites of the self-test."""

import pkgutil
import warnings
from dataclasses import replace
from importlib import metadata

import pytest
import torch

import fa_linear
from fa_core.backend import Device
from fa_core.backend.selftest import KernelFamily
from fa_core.backend.selftest.judging import TOLERANCE
from fa_core.cli import main
from fa_linear import host
from fa_linear import selftest_cases as cases
from fa_linear.precompile import layer_kernels
from fa_linear.selftest import FAMILIES

from . import delta_harness, delta_oracle


def test_the_command_finds_them():
    assert metadata.entry_points(group="fa_core.selftests")["linear"].load() is FAMILIES


@pytest.mark.parametrize(
    "name", [x if "steps" in x else pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES]
)
def test_right_results_use_at_most_half_of_the_tolerance(device, name):
    for case in pkgutil.resolve_name(FAMILIES[name].cases):
        torch.manual_seed(0)
        for result, error in case.errors(device).items():
            assert error <= (0 if result in case.exact else TOLERANCE / 2), (case.title, result)


def rounded_as_on_tensor_cores(return_final_state, **arguments):
    """The CPU's reference computes in fp32, and so says little of the kernels' error."""
    if arguments["q"].dtype == torch.float64:
        return fa_linear.gated_delta_rule(**arguments, return_final_state=return_final_state)
    inputs = delta_harness.Inputs(**arguments, dout=None)
    return delta_oracle.evaluate(delta_oracle.chunked, inputs, inputs.q.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("case", cases.DELTA + cases.WIDE_DELTA, ids=str)
def test_so_does_the_delta_rule_with_rounded_operands(case):
    torch.manual_seed(0)
    errors = replace(case, function=rounded_as_on_tensor_cores).errors("cpu")
    assert all(error < TOLERANCE / 2 for error in errors.values()), errors


@pytest.mark.slow
def test_the_command_passes(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    assert main(["selftest", "--backend", "linear"]) == 0
    assert capsys.readouterr().out.count("linear passed") == len(FAMILIES)


@pytest.mark.parametrize(("kda", "dk"), [(False, 128), (False, 256), (True, 128)])
def test_every_kernel_waits_for_a_suite(kda, dk, monkeypatch):
    def fail(family, device):
        raise RuntimeError(family.name)

    monkeypatch.setattr(KernelFamily, "require", fail)
    suites = set()
    for kernel in layer_kernels(Device("cuda", (8, 0)), torch.bfloat16, dk, 128, kda=kda):
        with pytest.raises(RuntimeError) as refusal:
            host.launcher(kernel.variant, torch.device("meta"))
        suites.add(str(refusal.value))
    rule = "kda" if kda else "delta" if dk == 128 else "wide-delta"
    assert suites == {rule, "conv", "norm", "steps", "delta-steps", "conv-steps"}


@pytest.mark.cuda_only
def test_the_first_question_may_come_under_capture(device, tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("FA_SKIP_SELFTEST")
    family = replace(FAMILIES["norm"], name="captured", proven_on=())
    x, weight = torch.randn(4, 128, device=device), torch.ones(128, device=device)
    expected, graph = fa_linear.gated_rms_norm(x, x, weight), torch.cuda.CUDAGraph()
    with warnings.catch_warnings(), torch.cuda.graph(graph):
        warnings.simplefilter("error", RuntimeWarning)  # that it is used untested
        family.require(x.device)
        out = fa_linear.gated_rms_norm(x, x, weight)
    graph.replay()
    assert torch.equal(out, expected)
    assert list(tmp_path.glob("selftest/*.verdict"))
