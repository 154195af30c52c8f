"""Compiling kernels beside one another. The DSL traces through global state, hence processes."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable

from fa_core.backend.compiler import Kernel

_CHILD = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1])).compile()"


def compile_ahead(kernels: Iterable[Kernel]) -> None:
    """Start a process for each kernel that is not in the disk cache or on its way there.

    The kernel's `launcher` waits for that process, and compiles by itself if it has failed.
    """
    if os.environ.get("FA_COMPILE_AHEAD") == "0":
        return
    for kernel in kernels:
        entry = kernel._entry()
        if not entry.is_intact():
            with contextlib.suppress(OSError), entry.reservation() as lock:
                _start(kernel, lock.fileno())


def _start(kernel: Kernel, lock: int) -> None:
    child = subprocess.Popen(
        [sys.executable, "-c", _CHILD, pickle.dumps(kernel).hex()],
        # It must compile the packages that this process imported, however it found them.
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        pass_fds=[lock],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    threading.Thread(target=child.wait, daemon=True).start()
