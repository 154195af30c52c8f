"""These tests run on the GPU in bf16 if there is one, and otherwise on the CPU in fp32."""

import importlib
import inspect

import pytest
import torch

import fa_core
from fa_core import dispatch
from fa_core.backend import Device
from fa_core.integrations.transformers import register

from ..conformance.harness.recovery import leave_gpu_usable
from .harness import DEVICE
from .sweep import summary

STOCK_FUNCTIONS = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "causal_conv1d_fn",
    "causal_conv1d_update",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "pretrained: downloads a model from the Hugging Face Hub")
    config.addinivalue_line("markers", "both_ends: `check` repeats it on the newest transformers")


def pytest_terminal_summary(terminalreporter):
    reports = (x for kind in terminalreporter.stats.values() for x in kind)
    notes = (dict(x.user_properties) for x in reports if getattr(x, "when", "") == "call")
    for line in summary.lines({x["family"]: x["verdicts"] for x in notes if "verdicts" in x}):
        terminalreporter.write_line(line)


@pytest.fixture(scope="package", autouse=True)
def registered():
    register()
    with pytest.MonkeyPatch.context() as patch:
        # Where fla is installed, transformers binds its kernels. The oracle is plain PyTorch.
        for family in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):
            module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
            for name in STOCK_FUNCTIONS:
                patch.setattr(module, name, inspect.unwrap(getattr(module, name)))
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield


@pytest.fixture(autouse=True)
def healthy_gpu(request):
    yield
    if DEVICE == "cuda":
        leave_gpu_usable(request)


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of `fa.attention`."""
    options, attention = [], fa_core.attention

    def recording(*tensors, **given):
        options.append(given)
        return attention(*tensors, **given)

    monkeypatch.setattr(fa_core, "attention", recording)
    return options


@pytest.fixture
def ran_on_the_expected_backend(monkeypatch):
    """Fail unless the test reached fa's attention, and only on the device's best backend."""
    backends, cached_plan = set(), dispatch.cached_plan

    def recording(problem, device, forced):
        choice = dispatch.choose(problem, Device.of(device), forced)
        backends.add(choice.backend)
        return cached_plan(problem, device, forced)

    monkeypatch.setattr(dispatch, "cached_plan", recording)
    yield
    if DEVICE == "cpu":
        assert backends == {"reference"}
    else:
        assert backends == {"sm90" if torch.cuda.get_device_capability() == (9, 0) else "sm120"}
