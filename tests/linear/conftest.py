"""Runs each test that takes `device` once for every selected device."""

import os

import pytest
import torch
from filelock import FileLock

from fa_linear import eager
from fa_linear.delta.kernels import config as delta_config

from ..conformance.harness.recovery import leave_gpu_usable


def selected_devices(config):
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    wanted = config.getoption("device") or present
    if "cuda" in wanted and "cuda" not in present:
        raise pytest.UsageError("cannot test --device cuda: there is no CUDA device")
    return [name for name in present if name in wanted]


def pytest_configure(config):
    selected_devices(config)  # refuse once here, and not in every file


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        devices = selected_devices(metafunc.config)
        cases = [pytest.param(name, False, id=name) for name in devices]
        on_hopper = "cuda" in devices and torch.cuda.get_device_capability() == (9, 0)
        if on_hopper and metafunc.definition.path.name.startswith(("test_delta", "test_kda")):
            cases.append(pytest.param("cuda", True, id="cuda-portable"))
        metafunc.parametrize(("device", "portable_tuning"), cases, indirect=["portable_tuning"])


def pytest_collection_modifyitems(config, items):
    # A test that has no meaning on a device is left out, so that a skip is always news.
    # Tests without a `device` belong to the CPU.
    devices = selected_devices(config)

    def applies(item):
        if os.path.dirname(__file__) != str(item.path.parent):
            return True
        device = item.callspec.params["device"] if "device" in item.fixturenames else "cpu"
        return device in devices and (device != "cpu" or not item.get_closest_marker("cuda_only"))

    items[:] = filter(applies, items)


@pytest.fixture(autouse=True)
def portable_tuning(request, monkeypatch):
    """Make Hopper run the delta rule as other GPUs do."""
    if getattr(request, "param", False):
        monkeypatch.setattr(delta_config, "HOPPER_TUNINGS", {})


@pytest.fixture(autouse=True)
def nothing_prepared():
    """A launch that an earlier test prepared would not see this one's patches."""
    eager._prepared.clear()


@pytest.fixture(autouse=True)
def every_kernel(monkeypatch):
    """A GPU's tests are of the kernels, even of those that would fail their self-test."""
    monkeypatch.setenv("FA_SKIP_SELFTEST", "1")


@pytest.fixture(autouse=True)
def healthy_gpu(request):
    on_gpu = "device" in request.fixturenames and request.getfixturevalue("device") == "cuda"
    yield
    if on_gpu:
        leave_gpu_usable(request)


@pytest.fixture
def most_of_the_gpu(device, tmp_path_factory):
    """For a case that takes up to 35 GB: the processes of one run take turns."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "large-offsets.lock"):
        yield
        if device == "cuda":
            torch.cuda.empty_cache()
