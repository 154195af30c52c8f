"""`python -m tests.emulator CAPABILITY MODULE [ARGUMENT ...]` runs a module on an emulated GPU."""

import runpy
import sys

import pytest

from . import gpu

capability, *sys.argv = sys.argv[1:]
gpu.pretend(pytest.MonkeyPatch(), gpu.capability_of(capability))
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
