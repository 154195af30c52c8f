"""Show the versions, the GPUs, the backends and what to install."""

from __future__ import annotations

import platform
import traceback

import torch

import fa_core
from fa_core import dispatch, linear_package
from fa_core.backend import Device, Problem
from fa_core.backend.selftest import machine
from fa_core.backend.store import cache_directory
from fa_core.dispatch import registry

_TOOLCHAIN = ("nvidia-cutlass-dsl", "apache-tvm-ffi", "cuda-python")
_TYPICAL = Problem.of(torch.bfloat16, 128, 128, window=True, backward=True)


def run() -> int:
    _print_versions()
    healthy = _print_backends()
    linear_is_healthy = _print_linear()
    print("GPUs")
    gpus = _gpus()
    for label, gpu in gpus.items():
        device = Device.of(gpu)
        _print_row(label, device.arch)
        if healthy:
            print("    a causal bf16 training call at head dim 128:")
            for line in str(dispatch.explain(_TYPICAL, device, gpu=gpu)).splitlines():
                print(f"      {line}")
        if linear_is_healthy and linear_package.load() and (lists := linear_package.kernel_lists()):
            print("    fa-linear:")
            for line in lists.describe(device):
                print(f"      {line}")
    if not gpus:
        cause = "" if torch.version.cuda else " (this build of PyTorch has no CUDA)"
        print(f"  none{cause}; CPU tensors run the reference")
    print(f"Kernel cache\n  {cache_directory()}")
    return 0 if healthy and linear_is_healthy else 1


def _print_row(name: str, value: str) -> None:
    print(f"  {name:<19} {value}")


def _print_versions() -> None:
    print("Versions")
    _print_row("fa-core", fa_core.__version__)
    _print_row("python", platform.python_version())
    _print_row("torch", torch.__version__)
    for name in _TOOLCHAIN:
        _print_row(name, machine.package_version(name))
    _print_row("NVIDIA driver", machine.driver_version())


def _print_backends() -> bool:
    """Return whether every installed backend can be imported."""
    print("Backends")
    healthy = True
    for name, entry in registry.entry_points().items():
        try:
            registry.load(name)
        except Exception as error:  # reported in full, and the rest is still worth seeing
            traceback.print_exc()
            _print_row(name, f"installed, but fails to import: {error!r}")
            healthy = False
        else:
            _print_row(name, f"{entry.dist.name} {entry.dist.version}" if entry.dist else "found")
    for name in registry.missing():
        _print_row(name, f"not installed; {registry.install_advice(name)}")
    _print_row(registry.REFERENCE, "built in")
    return healthy


def _print_linear() -> bool:
    """Return False if fa-linear is installed and cannot be imported."""
    print("Linear attention")
    try:
        package = linear_package.load()
    except Exception as error:
        traceback.print_exc()
        _print_row("fa-linear", f"installed, but fails to import: {error!r}")
        return False
    missing = f"not installed; {linear_package.INSTALL_ADVICE}"
    _print_row("fa-linear", missing if package is None else package.__version__)
    return True


def _gpus() -> dict[str, torch.device]:
    devices = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    return {f"{x} {machine.model(x)}": x for x in devices}
