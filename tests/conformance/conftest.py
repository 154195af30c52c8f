"""Runs each test once for every selected backend."""

import pytest
import torch
from filelock import FileLock

from fa_core import dispatch
from fa_core.backend import Device

from .harness.backends import select_backends
from .harness.recovery import leave_gpu_usable


def pytest_configure(config):
    select_backends(config.getoption("backend"))  # refuse once here, and not in every file


def pytest_generate_tests(metafunc):
    backends = select_backends(metafunc.config.getoption("backend"))
    metafunc.parametrize("backend", backends, ids=[backend.label for backend in backends])


def pytest_collection_modifyitems(items):
    # A test that has no meaning for a backend is left out, so that a skip is always news.
    items[:] = [
        item
        for item in items
        if all(
            item.callspec.params["backend"].has(*marker.args)
            for marker in item.iter_markers("needs")
        )
    ]


@pytest.fixture(autouse=True)
def chosen_config(backend, monkeypatch):
    for target, value in backend.patches:
        monkeypatch.setattr(target, value)
    dispatch.cached_plan.cache_clear()


@pytest.fixture(autouse=True)
def healthy_gpu(backend, request):
    yield
    if backend.device == "cuda":
        leave_gpu_usable(request)


@pytest.fixture
def most_of_the_gpu(backend, tmp_path_factory):
    """A case takes up to 35 GB, so the processes of one run take turns."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "large-offsets.lock"):
        yield
        if backend.device == "cuda":
            torch.cuda.empty_cache()


@pytest.fixture
def ran_on_the_backend(backend, monkeypatch):
    """For functions without a `backend` argument: fail unless they planned on this one alone."""
    chosen, cached_plan = set(), dispatch.cached_plan

    def recording(problem, device, forced):
        chosen.add(dispatch.choose(problem, Device.of(device), forced).backend)
        return cached_plan(problem, device, forced)

    monkeypatch.setattr(dispatch, "cached_plan", recording)
    yield
    assert chosen == {backend.name}
