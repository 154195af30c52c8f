"""The child process of a `KernelFamily`: `python -m fa_core.backend.selftest CASES DEVICE`."""

import pkgutil
import sys

import torch

from fa_core.backend import Device, compile_ahead
from fa_core.backend.selftest.judging import run_cases

if __name__ == "__main__":
    name, device = sys.argv[1:]
    cases, target = pkgutil.resolve_name(name), Device.of(torch.device(device))
    if target.type == "cuda":
        kernels = [kernel for case in cases if case.kernels for kernel in case.kernels(target.arch)]
        compile_ahead(kernels[1:])  # the first case compiles the first
    sys.exit(run_cases(cases, lambda case: [case.check(device)], device))
