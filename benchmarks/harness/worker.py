"""A process for one contender. Importing FlashAttention-4 patches the DSL, so none may share."""

from __future__ import annotations

import multiprocessing
import pkgutil
import traceback
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from harness.contenders import UnsupportedCase, WorkerSettings

MAX_STARTS = 3
MEASUREMENTS = "harness.measurements:Measurements"  # by name, as it imports PyTorch


class ContenderError(Exception):
    """The contender raised, crashed or hung."""


class Worker:
    """Calls the methods of a `served` object in a process that is replaced if it is lost."""

    def __init__(
        self, contender: str, settings: WorkerSettings, served: str = MEASUREMENTS
    ) -> None:
        self.contender, self.settings, self._served = contender, settings, served
        self._process: BaseProcess | None = None
        self._starts_left = MAX_STARTS
        self._last_loss = ""

    def call(self, method: str, *arguments: object) -> Any:
        if self._process is None:
            self._start()
        return self._exchange((method, arguments))

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()  # it holds nothing to save, and may be stuck in a kernel
            self._process.join()
            self._pipe.close()
            self._process = None

    def _start(self) -> None:
        if not self._starts_left:
            raise ContenderError(self._last_loss)
        self._starts_left -= 1
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, self._served), daemon=True)
        self._process.start()
        far_end.close()
        try:
            self._exchange((self.contender, self.settings))
        except ContenderError:
            self._starts_left = 0  # an import that failed once will fail again
            raise

    def _exchange(self, request: object) -> Any:
        try:
            self._pipe.send(request)
            if self._pipe.poll(self.settings.timeout_s):
                status, value = self._pipe.recv()
            else:
                status, value = "lost", f"no answer within {self.settings.timeout_s:g} s"
        except (EOFError, OSError):
            status, value = "lost", "the process died"
        if status == "lost":
            self._last_loss = value
            self.close()
        if status == "declined":
            raise UnsupportedCase(value)
        if status != "ok":
            raise ContenderError(value)
        return value


def _serve(pipe: Connection, served: str) -> None:
    try:
        import torch

        target = pkgutil.resolve_name(served)(*pipe.recv())
    except Exception as error:
        pipe.send(("lost", _describe(error)))
        return
    pipe.send(("ok", None))

    while True:
        method, arguments = pipe.recv()
        try:
            reply = "ok", getattr(target, method)(*arguments)
        except UnsupportedCase as reason:
            reply = "declined", str(reason)
        except Exception as error:
            reply = "failed", _describe(error)
            try:
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
            except RuntimeError:  # a CUDA context never recovers from a fault
                reply = "lost", _describe(error)
        pipe.send(reply)


def _describe(error: Exception) -> str:
    """A summary on the first line, then the traceback."""
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    return "\n".join([summary, "".join(traceback.format_exception(error))])
