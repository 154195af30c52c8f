"""Compiling kernels beside one another. The DSL traces through global state, hence processes."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence

from fa_core.backend.compiler import Kernel, Launcher

# A tenth of so short a life would go to searching PyTorch's objects for garbage.
_CHILD = (
    "import gc, pickle, sys; gc.disable(); pickle.loads(bytes.fromhex(sys.argv[1])).ensure_cached()"
)


def compile_ahead(kernels: Iterable[Kernel]) -> None:
    """Start a process for each kernel that is not in the disk cache or on its way there.

    The kernel's `launcher` waits for a process that has begun to compile, but not for its imports.
    """
    for kernel in kernels:
        _hand_to_child(kernel)


def load_together(needed: Sequence[Kernel], alternatives: Sequence[Kernel] = ()) -> list[Launcher]:
    """The launchers of the kernels that a call needs, compiled side by side.

    Put the slowest to compile first: this process takes it, as it has nothing left to import.
    `alternatives` serve calls of other sizes, which are to start no compile. So they are loaded
    too, unless a child is compiling them.
    """
    spare_cores = max(len(os.sched_getaffinity(0)) - len(needed), 0)
    compile_ahead([*needed[1:], *alternatives[:spare_cores]])  # more would slow the needed ones
    launchers = [kernel.launcher() for kernel in needed]
    for kernel in [x for x in alternatives if not _hand_to_child(x)]:
        kernel.launcher()
    return launchers


def _hand_to_child(kernel: Kernel) -> bool:
    """Says whether a child, of this process or another, now has it."""
    if os.environ.get("FA_COMPILE_AHEAD") == "0" or (entry := kernel._entry()).is_intact():
        return False
    try:
        with entry.reservation() as lock:
            if lock is not None:
                _start(kernel, lock.fileno())
    except OSError:
        return False
    return True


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
