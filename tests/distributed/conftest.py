"""Runs each test that takes `world` in every world, and each that takes `pair` in those of two."""

from multiprocessing import forkserver

import pytest
import torch

from .world import Spec, World

# Now, so that it imports while pytest collects. Not in world.py, which the server itself imports.
forkserver.ensure_running()

SPECS = [
    *(Spec("gloo", "cpu", size) for size in (2, 3, 4)),
    Spec("gloo", "cuda", 2),  # NCCL refuses two ranks on one card
    Spec("nccl", "cuda", 1),
]


def pytest_generate_tests(metafunc):
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    devices = metafunc.config.getoption("device") or present
    if not set(devices) <= set(present):
        raise pytest.UsageError("cannot test --device cuda: there is no CUDA device")
    specs = [spec for spec in SPECS if spec.device in devices]
    choices = {
        "world": specs,
        "pair": [spec for spec in specs if spec.size == 2],
        "smallest": [spec for spec in specs if spec.size <= 2],
    }
    for name, chosen in choices.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, chosen, ids=str, indirect=True)


@pytest.fixture(scope="session")
def worlds():
    worlds = {spec: World(spec) for spec in SPECS}  # each starts on its first use
    yield worlds
    for world in worlds.values():
        world.close()


@pytest.fixture
def world(request, worlds):
    return worlds[request.param]


@pytest.fixture
def pair(request, worlds):
    return worlds[request.param]


@pytest.fixture
def smallest(request, worlds):
    """For slow cases: the worlds of two, and NCCL's."""
    return worlds[request.param]


@pytest.fixture
def four_cpus(worlds):
    return worlds[Spec("gloo", "cpu", 4)]
