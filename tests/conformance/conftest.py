"""Runs each test once for every selected backend."""

import os

import pytest
import torch

from fa_core import dispatch

from .harness.backends import select_backends
from .harness.memory import release_large_cache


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
def chosen_rung(backend, monkeypatch):
    for target, value in backend.patches:
        monkeypatch.setattr(target, value)
    dispatch.cached_plan.cache_clear()


@pytest.fixture(autouse=True)
def healthy_gpu(backend, request):
    """Keep one test's device fault or cached memory from failing the tests after it."""
    yield
    if backend.device != "cuda":
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError as fault:
        # A CUDA context never recovers from a fault. xdist replaces a worker that exits.
        if hasattr(request.config, "workerinput"):
            os._exit(1)
        request.session.shouldfail = f"the GPU faulted in {request.node.nodeid}: {fault}"
        raise
    release_large_cache()
