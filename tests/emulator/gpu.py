"""Makes the packages take the CPU for a GPU, whose kernels the interpreter runs."""

import os
import sys
from types import SimpleNamespace

import torch

from fa_core.backend import Device, Kernel

_RESIDENT_BLOCKS = 4
_SHARED_KB = {(8, 0): 164, (8, 7): 164, (9, 0): 228, (10, 0): 228, (10, 3): 228}


def _is_on_gpu_for_linear(tensor):
    """fa-linear chooses its reference by the device. float64 keeps that within reach."""
    caller = sys._getframe(2).f_globals.get("__name__", "")
    return caller.startswith(("fa_linear", "tests.linear")) and tensor.dtype != torch.float64


def capability_of(text):
    return tuple(map(int, text.split(".")))


def pretend(patch, capability):
    """Until the `pytest.MonkeyPatch` is undone."""
    from . import library  # not above: it needs the packages that kernels need

    # By default so few that a block of a persistent kernel takes several tiles.
    count = int(os.environ.get("FA_EMULATED_MULTIPROCESSORS", _RESIDENT_BLOCKS))
    shared = 1024 * _SHARED_KB.get(capability, 100)
    library.interpreter().describe_gpu(_RESIDENT_BLOCKS, shared - 1024)
    gpu = SimpleNamespace(
        name="emulated GPU",
        multi_processor_count=count,
        shared_memory_per_multiprocessor=shared,
        max_threads_per_multi_processor=2048,
    )
    # Their child processes would have no emulator.
    patch.setenv("FA_SKIP_SELFTEST", "1")
    patch.setenv("FA_COMPILE_AHEAD", "0")
    patch.setattr(Kernel, "_load_or_build", library.launcher)
    patch.setattr(Device, "of", lambda device: Device("cuda", capability))
    patch.setattr("fa_core.cli.selftest_inputs.multiprocessors", lambda device: count)
    patch.setattr(torch.cuda, "get_device_properties", lambda device=None: gpu)
    patch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    patch.setattr(torch.Tensor, "is_cpu", property(lambda x: not _is_on_gpu_for_linear(x)))
    patch.setattr(torch.Tensor, "is_cuda", property(lambda x: _is_on_gpu_for_linear(x)))
