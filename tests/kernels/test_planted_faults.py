"""Each planted fault changes its kernel, and the self-test catches each."""

import functools
import os
from unittest import mock

import pytest
import torch

from fa_core.backend import Device
from fa_core.backend.selftest import child
from fa_core.backend.selftest.child import Outcome
from fa_core.cli import selftest_cases
from fa_core.dispatch import registry

from .. import emulator
from . import planted_faults
from .planted_faults import FAULTS, SUITES, TARGETS

pytestmark = pytest.mark.slow

HOPPER = Device("cuda", (9, 0))


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))


@functools.cache
def sound_code(kernel):
    return kernel.compile().cubin


@pytest.mark.usefixtures("own_cache")
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_changes_the_machine_code(name):
    kernel = FAULTS[name].target.kernel(HOPPER)
    sound = sound_code(kernel)
    with FAULTS[name].planted():
        assert kernel.compile().cubin != sound


@pytest.mark.usefixtures("own_cache")
def test_a_patch_without_a_fault_does_not():
    fault = FAULTS["forward: no rescale in registers"]
    kernel = fault.target.kernel(HOPPER)
    sound = sound_code(kernel)
    with fault._replace(stand_in=lambda sound, *given: sound(*given)).planted():
        assert kernel.compile().cubin == sound


@pytest.mark.parametrize("suite", ["attention", "kv-cache"])
def test_the_suite_has_the_problems_whose_kernels_are_spoilt(suite, monkeypatch):
    asked = set()

    def decline(problem, device):
        asked.add(problem)
        return "it only takes notes"

    monkeypatch.setattr(registry.load("sm120"), "decline", decline)
    selftest_cases.main("sm120", "cpu", suite)
    assert {target.problem for target in TARGETS if target.suite == suite} <= asked


def verdict_of(target, name):
    """From the GPU, or else from an emulated one that suits the target."""
    command = (planted_faults.__name__, name)
    if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (9, 10):
        return child.run(command, "cuda", child.TIME_LIMIT)
    capability = "10.0" if target.backend == "sm100" else "12.0"
    # The delta rule splits a sequence only if multiprocessors would be idle.
    many = {"FA_EMULATED_MULTIPROCESSORS": "84"} if target.backend == "linear" else {}
    with mock.patch.dict(os.environ, many):
        return child.run((emulator.__name__, capability, *command), "cpu", 3 * child.TIME_LIMIT)


@pytest.mark.parametrize("suite", SUITES)
def test_the_sound_kernels_pass(suite):
    outcome, log = verdict_of(SUITES[suite], suite)
    assert outcome is Outcome.PASSED, log


@pytest.mark.parametrize("name", FAULTS)
def test_the_self_test_catches_it(name):
    outcome, log = verdict_of(FAULTS[name].target, name)
    assert outcome is Outcome.MISMATCH, log
