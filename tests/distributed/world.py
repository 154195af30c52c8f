"""A process for each rank, kept alive between tests. Each runs the functions that it is sent."""

import datetime
import io
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from fa_core.backend.compiler import loaded_kernel_count

# A CPU's ranks are forked from a process that has done the slow imports. CUDA forbids that.
_START_METHODS = {"cpu": "forkserver", "cuda": "spawn"}
multiprocessing.set_forkserver_preload(
    [
        "torch.distributed.tensor.debug",  # before ours; test_dtensor.py tries the other order
        "torch._dynamo.backends.debugging",
        "fa_linear.distributed",
        f"{__package__}.calls",
    ]
)

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PATIENCE = {"cpu": 180, "cuda": 600}  # seconds; on a GPU, a call may compile kernels
_GRACE = 3  # for the other ranks, once one has failed


class Spec(NamedTuple):
    backend: str
    device: str
    size: int

    def __str__(self):
        return f"{self.backend}-{self.device}-{self.size}"


class World:
    def __init__(self, spec):
        self.spec, self.size, self.device = spec, spec.size, spec.device
        self._processes, self._pipes = [], []

    def run(self, function, *args, **kwargs):
        """Each rank's `function(*args, **kwargs)`. Tensors travel to its device and back."""
        __tracebackhide__ = True
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send_bytes(_dump((function, args, kwargs)))
        answers = self._collect()
        failures = [f"rank {rank}: {x}" for rank, (ok, x) in enumerate(answers) if not ok]
        if failures:
            self.close()  # a collective may be half done
            pytest.fail("\n".join(failures), pytrace=False)
        return [value for _, value in answers]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._directory.cleanup()
        self._processes, self._pipes = [], []

    def _start(self):
        self._directory = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context(_START_METHODS[self.device])
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (self.spec, rank, os.path.join(self._directory.name, "store"), theirs)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def _collect(self):
        answers, deadline = {}, time.monotonic() + _PATIENCE[self.device]
        while pending := [pipe for pipe in self._pipes if pipe not in answers]:
            ready = wait(pending, max(deadline - time.monotonic(), 0))
            if not ready:
                break
            for pipe in ready:
                try:
                    answers[pipe] = _load(pipe.recv_bytes(), "cpu")
                except (EOFError, ConnectionError):
                    answers[pipe] = (False, "died")
                if not answers[pipe][0]:
                    deadline = time.monotonic() + _GRACE
        return [answers.get(pipe, (False, "did not answer")) for pipe in self._pipes]


def assert_kernels_ran(x):
    """For a rank to call: a GPU's result must come from our kernels, and a CPU's must not."""
    if x.is_cuda:  # a rank whose queries see no key launches nothing
        assert loaded_kernel_count() > 0 or not x.any()
    else:
        assert loaded_kernel_count() == 0


def _dump(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _load(data, device):
    return torch.load(io.BytesIO(data), map_location=device, weights_only=False)


def _serve(spec, rank, store, pipe):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a daemon may not start a pool
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    os.environ.pop("FA_CHECK_INPUTS", None)
    torch.set_num_threads(1)
    if spec.device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(
        spec.backend,
        store=dist.FileStore(store, spec.size),
        rank=rank,
        world_size=spec.size,
        timeout=datetime.timedelta(seconds=_PATIENCE[spec.device]),
    )
    assert dist.get_backend() == spec.backend
    while True:
        data = pipe.recv_bytes()
        try:
            function, args, kwargs = _load(data, spec.device)
            answer = _dump((True, function(*args, **kwargs)))
        except BaseException:  # pytest's own failures are not Exceptions
            answer = _dump((False, traceback.format_exc()))
        pipe.send_bytes(answer)
