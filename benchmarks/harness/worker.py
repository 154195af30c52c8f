"""A process for one contender. Importing FlashAttention-4 patches the DSL, so none may share."""

import functools
import multiprocessing
import traceback
from multiprocessing.connection import Connection
from typing import Any

import torch

from harness.contenders import UnsupportedCase, WorkerSettings
from harness.measurements import Measurements

MAX_STARTS = 3


class ContenderError(Exception):
    """The contender raised, crashed or hung."""


class Worker:
    """Calls the methods of a `served` object in a process that is replaced if it is lost."""

    def __init__(self, name: str, settings: WorkerSettings, served: type = Measurements) -> None:
        self.name, self.settings, self._served = name, settings, served
        self.description: dict[str, Any] = {}  # the object's, once it has started
        self._process: multiprocessing.Process | None = None
        self._losses: list[ContenderError] = []

    def call(self, method: str, *arguments: object) -> Any:
        if len(self._losses) == MAX_STARTS:
            raise self._losses[-1]
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, far_end = context.Pipe()
            setup = (far_end, self._served, self.name, self.settings)
            self._process = context.Process(target=_serve, args=setup, daemon=True)
            self._process.start()
            far_end.close()
            self.description = self.call("describe")
        try:
            self._pipe.send((method, arguments))
            hung = ContenderError(f"no answer within {self.settings.timeout_s:g} s"), True
            reply, is_lost = self._pipe.recv() if self._pipe.poll(self.settings.timeout_s) else hung
        except (EOFError, OSError):
            reply, is_lost = ContenderError("the process died"), True
        if is_lost:
            self._losses.append(reply)
            self.close()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()  # it holds nothing to save, and may be stuck in a kernel
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Connection, served: type, *setup: object) -> None:
    target = functools.cache(lambda: served(*setup))
    while True:
        (method, arguments), is_lost = pipe.recv(), False
        try:
            reply = getattr(target(), method)(*arguments)
        except UnsupportedCase as reason:
            reply = UnsupportedCase(str(reason))  # without the traceback, which holds tensors
        except Exception as error:
            reply = ContenderError(f"{type(error).__name__}: {error}\n{traceback.format_exc()}")
            try:
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
            except RuntimeError:  # a CUDA context never recovers from a fault
                is_lost = True
        pipe.send((reply, is_lost))
