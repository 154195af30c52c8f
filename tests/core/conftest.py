import functools
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from fa_core import dispatch
from fa_core.backend import Device
from fa_core.integrations import sdpa
from fa_core.reference.plan import ReferencePlan

from .helpers import HOPPER, FakeBackend, LoggedPlan, forget, like_a_gpu_backend


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Hide the real backends. `install(name, x)` adds a backend, or a module with that source."""
    discover = metadata.distributions
    modules = []
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(metadata, "distributions", lambda: discover(path=[str(tmp_path)]))

    def install(name, backend):
        module = f"fake_{name}"
        modules.append(module)
        info = tmp_path / f"{module}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[fa_core.backends]\n{name} = {module}:backend\n")
        if isinstance(backend, str):
            (tmp_path / f"{module}.py").write_text(backend)
        else:
            sys.modules[module] = SimpleNamespace(backend=backend, __file__=__file__)
        forget()
        return backend

    forget()
    yield install
    forget()
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def on_hopper(monkeypatch, install):
    """Dispatch CPU tensors as if they were on a Hopper GPU."""
    monkeypatch.setattr(Device, "of", lambda device: HOPPER)


@pytest.fixture
def spy(install, on_hopper):
    """The backend that every call goes to."""
    return install("spy", FakeBackend())


@pytest.fixture
def device():
    """For tests that hold on any device: the GPU if there is one."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def launches(request, monkeypatch, device):
    """The passes that reach a kernel backend, in order. On the CPU a fake one stands in."""
    if device == "cpu":
        request.getfixturevalue("on_hopper")
        request.getfixturevalue("install")("kernels", FakeBackend(decline=like_a_gpu_backend))
    log, cached_plan = [], dispatch.cached_plan

    @functools.cache
    def logged_plan(*key):
        plan = cached_plan(*key)
        assert not isinstance(plan, ReferencePlan)
        return LoggedPlan(plan, log)

    monkeypatch.setattr(dispatch, "cached_plan", logged_plan)
    return log


@pytest.fixture
def sdpa_hook(monkeypatch, device, launches):
    """The integration, aimed at `device` and not yet registered."""
    monkeypatch.setattr(sdpa, "_DEVICE_TYPE", device)
    yield sdpa
    sdpa.unregister()
