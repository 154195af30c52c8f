"""What a self-test's verdict depends on outside this library: the GPU, its driver and the DSL."""

from __future__ import annotations

import ctypes
import functools
import platform
from importlib import metadata

import torch


def model(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()


def package_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


@functools.cache
def driver_version() -> str:
    """NVIDIA's release, such as 580.65.06. Without NVML, the CUDA version that it supports."""
    return _nvml_driver_version() or _cuda_driver_version() or "not found"


def _nvml_driver_version() -> str | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    text = ctypes.create_string_buffer(80)
    failed = nvml.nvmlSystemGetDriverVersion(text, len(text))
    nvml.nvmlShutdown()  # counted, so other users of NVML keep theirs
    return None if failed else text.value.decode()


def _cuda_driver_version() -> str | None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    number = ctypes.c_int()
    if cuda.cuDriverGetVersion(ctypes.byref(number)):
        return None
    return f"for CUDA {number.value // 1000}.{number.value % 1000 // 10}"
