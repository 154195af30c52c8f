"""`precompile --linear` and `info`."""

import sys

import pytest
import torch

from fa_core.backend import Device, Kernel
from fa_core.cli import info, main
from fa_linear import precompile
from fa_linear.nn import GatedDeltaNet, KimiDeltaAttention

from .streaming_harness import launches

PRECOMPILE = ["precompile", "--arch", "sm_90a", "--head-dim", "128", "--linear"]


@pytest.fixture
def stored(monkeypatch):
    """The kernels' names. The compile checks build them."""
    names = []
    monkeypatch.setattr(Kernel, "ensure_cached", lambda kernel: names.append(kernel.name))
    return names


def kinds(names):
    return sorted("-".join(name.split("-")[:2]) for name in names)


def test_each_kernel_of_both_layers_is_compiled_once(stored):
    assert main([*PRECOMPILE, "gdn", "kda"]) == 0
    twice = [f"{op}-{way}" for op in ("delta", "kda", "norm") for way in ("forward", "backward")]
    steps = ["conv-step", "conv-steps", "delta-step", "delta-steps", "kda-steps"]
    assert kinds(stored) == sorted([*twice, *twice, "conv-forward", "conv-backward", *steps])
    assert len(set(stored)) == len(stored)


def test_the_flags_are_passed_on(stored):
    flags = [
        "kda",
        "--forward-only",
        "--layout",
        "packed",
        "--dtype",
        "fp16",
        "--head-dim-v",
        "200",
    ]
    assert main([*PRECOMPILE, *flags]) == 0
    assert stored[0] == "kda-forward-float16-128x256-packed-sm_90a"
    assert not any("backward" in name for name in stored) and len(stored) == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["kda", "--head-dim", "192"], "at most 128"),
        (["gdn", "--head-dim-v", "512"], "at most 256"),
        (["gdn", "--arch", "sm_75"], "8.0 or newer"),
        (["gdn", "--paged"], "--paged does not apply"),
    ],
)
def test_a_refusal_comes_before_any_compile(stored, flags, message, capsys):
    assert main([*PRECOMPILE, *flags]) == 1
    assert message in capsys.readouterr().err and not stored


def test_without_the_package(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "fa_linear", None)
    assert main([*PRECOMPILE, "gdn"]) == 1
    assert "./packages/fa-linear" in capsys.readouterr().err


@pytest.mark.cuda_only
@pytest.mark.parametrize("kda", [False, True])
def test_a_layer_launches_exactly_what_is_listed(device, kda):
    options = {"device": device, "dtype": torch.bfloat16}
    layer = KimiDeltaAttention(64, 2, **options) if kda else GatedDeltaNet(64, 2, 4, **options)
    x = torch.randn(1, 9, 64, **options)
    with launches() as launched:
        for cu_seqlens in (None, torch.tensor([0, 4, 9], device=device)):
            layer(x, cu_seqlens=cu_seqlens).sum().backward()
        for tokens in (x, x[:, 0]):
            layer.step(tokens, layer.zero_state(1))
    listed = precompile.layer_kernels(Device.of(x.device), x.dtype, 128, 128, kda=kda)
    assert set(launched) == {kernel.variant for kernel in listed}


@pytest.mark.parametrize("capability", [(9, 0), (12, 0)], ids=str)
def test_info_says_what_runs_on_each_gpu(monkeypatch, capsys, capability):
    monkeypatch.setattr(info, "_gpus", lambda: {"cuda:0 Some GPU": torch.device("cpu")})
    monkeypatch.setattr(Device, "of", lambda gpu: Device("cuda", capability))
    monkeypatch.setattr(info, "_print_backends", lambda: False)
    main(["info"])
    text = capsys.readouterr().out
    assert "the norm: kernels" in text
    assert ("kernels if their self-test passes" in text) == (capability != (9, 0))
