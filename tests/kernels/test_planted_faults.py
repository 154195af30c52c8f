"""Each planted fault changes its kernel, and the self-test catches each."""

import functools

import pytest
import torch

from fa_core.backend import Device
from fa_core.backend.selftest import child
from fa_core.backend.selftest.child import Outcome
from fa_core.cli import selftest_cases
from fa_core.dispatch import registry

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


if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (9, 10):

    @pytest.mark.parametrize("suite", SUITES)
    def test_the_sound_kernels_pass(suite):
        outcome, log = child.run((planted_faults.__name__, suite), "cuda", child.TIME_LIMIT)
        assert outcome is Outcome.PASSED, log

    @pytest.mark.parametrize("name", FAULTS)
    def test_the_self_test_catches_it(name):
        outcome, log = child.run((planted_faults.__name__, name), "cuda", child.TIME_LIMIT)
        assert outcome is Outcome.MISMATCH, log
