"""Locks that survive `fork`, whose child gets every lock but only the thread that forked."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable


def at_fork(**hooks: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


class ThreadLock:
    """A reentrant lock that is free in a child. It lives as long as the process.

    A fork first waits up to `patience` seconds for the holder, so as not to copy half-done work.
    """

    def __init__(self, patience: float = 0) -> None:
        self.patience = patience
        self._renew()
        at_fork(before=self._pause, after_in_parent=self._resume, after_in_child=self._renew)

    def held(self) -> contextlib.AbstractContextManager[bool]:
        return self._lock

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def _pause(self) -> None:
        self._lock.acquire(timeout=self.patience)

    def _resume(self) -> None:
        with contextlib.suppress(RuntimeError):  # patience ran out, so another thread holds it
            self._lock.release()
