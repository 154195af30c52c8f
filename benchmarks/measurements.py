"""What is measured of one contender. This runs in the contender's own process."""

from __future__ import annotations

import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from contenders import CONTENDERS
from grid import Cell
from inputs import make_inputs
from timing import cpu_milliseconds, gpu_milliseconds
from torch.nn.functional import scaled_dot_product_attention

SAMPLE_SIZE = 4096
RESULTS = ("out", "dq", "dk", "dv")


def _sample(tensor: torch.Tensor) -> list[float]:
    generator = torch.Generator().manual_seed(0)
    indices = (torch.randint(size, (SAMPLE_SIZE,), generator=generator) for size in tensor.shape)
    return tensor.detach()[tuple(index.to(tensor.device) for index in indices)].tolist()


def _installed_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


class Measurements:
    """The driver calls the public methods through a pipe."""

    def __init__(self, contender: str, device: str) -> None:
        self.device, self.on_gpu = device, device == "cuda"
        if self.on_gpu and not torch.cuda.is_available():
            raise RuntimeError("there is no CUDA device (--smoke runs without one)")
        self.attention, self.version = CONTENDERS[contender].load()

    def describe(self) -> dict[str, Any]:
        machine = {
            "device": torch.cuda.get_device_name() if self.on_gpu else "CPU",
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "cutlass_dsl": _installed_version("nvidia-cutlass-dsl"),
        }
        return {"machine": machine, "version": self.version}

    def warm_up(self, cell: Cell) -> None:
        """Compile or load the cell's kernels."""
        self._load(cell)
        self._backward(self._forward())
        self.synchronize()

    def enter(self, cell: Cell) -> dict[str, Any]:
        """Make the cell the one that is timed. Return its peak memory and samples of results."""
        self._load(cell)
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        self.out = self._forward()
        results = (self.out, *self._backward(self.out))
        return {
            "peak_bytes": torch.cuda.max_memory_allocated() - before if self.on_gpu else None,
            "samples": dict(zip(RESULTS, map(_sample, results), strict=True)),
        }

    def time(self, pass_name: str, budget_ms: float) -> float:
        call = {"forward": self._forward, "backward": lambda: self._backward(self.out)}[pass_name]
        return (gpu_milliseconds if self.on_gpu else cpu_milliseconds)(call, budget_ms)

    def errors(self, cell: Cell) -> dict[str, float]:
        """Each result's distance from float64's, as a share of its norm."""
        self._load(cell)
        out = self._forward()
        q, k, v = wide = [x.detach().double().requires_grad_() for x in self.leaves]
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        exact = scaled_dot_product_attention(*heads_first, is_causal=cell.causal, enable_gqa=True)
        exact = exact.transpose(1, 2)
        expected = (exact, *torch.autograd.grad(exact, wide, self.dout.double()))
        pairs = zip(RESULTS, (out, *self._backward(out)), expected, strict=True)
        return {name: ((got - right).norm() / right.norm()).item() for name, got, right in pairs}

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def _load(self, cell: Cell) -> None:
        # Blocks that are cut from the last cell's would round the peak up by chance amounts.
        self.leaves = self.dout = self.out = None
        if self.on_gpu:
            torch.cuda.empty_cache()
        *inputs, self.dout = make_inputs(cell, self.device)
        # As in training, the forward has to keep what the backward needs.
        self.leaves = [x.requires_grad_() for x in inputs]
        self.cell = cell

    def _forward(self) -> torch.Tensor:
        return self.attention(*self.leaves, self.cell)

    def _backward(self, out: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(out, self.leaves, self.dout, retain_graph=True)
