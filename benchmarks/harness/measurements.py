"""What is measured of one contender. This runs in the contender's own process."""

import platform
from collections.abc import Callable
from functools import partial
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor

from harness.cases import BenchmarkCase
from harness.contenders import CONTENDERS, BoundCall, WorkerSettings, bind_float64
from harness.inputs import make_inputs
from harness.timing import TurnTimer

SAMPLE_SIZE = 4096
FLOAT64_NOISE = 1e-12  # as a share of dout's norm: what is left of terms that cancel exactly


def _sample(tensor: Tensor) -> list[float]:
    generator = torch.Generator().manual_seed(0)
    indices = (torch.randint(size, (SAMPLE_SIZE,), generator=generator) for size in tensor.shape)
    return tensor.detach()[tuple(index.to(tensor.device) for index in indices)].tolist()


def _run(
    call: BoundCall, leaves: dict[str, Tensor], dout: Tensor | None
) -> tuple[dict[str, Tensor], dict[str, Callable[[], object]]]:
    """The results by name, and each pass as a call to repeat. With no `dout` there is one pass."""
    results = dict(zip(("out", "final state"), call.outputs(call.forward()), strict=False))
    passes = {"forward": call.forward}
    if call.backward:
        passes["backward"] = call.backward
    elif dout is not None:
        arguments = results["out"], tuple(leaves.values()), dout.to(results["out"])
        passes["backward"] = backward = partial(torch.autograd.grad, *arguments, retain_graph=True)
        results |= {f"d{name}": x for name, x in zip(leaves, backward(), strict=True)}
    return results, passes


class Measurements:
    """The driver calls the public methods through a pipe."""

    def __init__(self, contender: str, settings: WorkerSettings) -> None:
        self.device, self.on_gpu = settings.device, settings.device == "cuda"
        if self.on_gpu and not torch.cuda.is_available():
            raise RuntimeError("there is no CUDA device (--smoke runs without one)")
        self.contender = CONTENDERS[contender]
        self.bind, self.version = self.contender.load(settings)

    def describe(self) -> dict[str, Any]:
        machine = {
            "device": torch.cuda.get_device_name() if self.on_gpu else "CPU",
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "cutlass_dsl": next((x.version for x in distributions(name="nvidia-cutlass-dsl")), ""),
        }
        return {"machine": machine, "version": self.version}

    def warm_up(self, case: BenchmarkCase) -> None:
        """Compile or load the case's kernels."""
        _run(*self._load(case))
        torch.get_device_module(self.device).synchronize()

    def enter(self, case: BenchmarkCase) -> dict[str, Any]:
        """Make the case the one that is timed. Return its peak memory and samples of results."""
        call, leaves, dout = self._load(case)
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        results, passes = _run(call, leaves, dout)
        peak = torch.cuda.max_memory_allocated() - before if self.on_gpu and results else None
        samples = {name: _sample(x) for name, x in results.items()}
        del results  # so that the timed calls reuse their memory
        self.timers = {name: TurnTimer(run, self.device) for name, run in passes.items()}
        if self.on_gpu and samples and getattr(case, "cache", ""):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                returned = call.forward()
            graph.replay()
            self.timers["forward"].gpu_call = graph.replay
            samples = dict(zip(samples, map(_sample, call.outputs(returned)), strict=True))
        return {"peak": peak, "samples": samples, "passes": list(passes)}

    def time(self, pass_name: str, clock: str) -> dict[str, float]:
        timer = self.timers[pass_name]
        return timer.gpu_turn() if clock == "GPU" else timer.eager_turn()

    def errors(self, case: BenchmarkCase) -> dict[str, float | None]:
        """Each result's distance from float64's as a share of its norm, or None if that is 0.

        With FP8, "out" is the whole error. "inputs" is what quantising them costs float64 itself,
        and "kernel" is the distance from float64 on the dequantised inputs.
        """
        call, leaves, dout = self._load(case)
        results, _ = _run(call, leaves, dout)
        wide = {n: x.detach().double().requires_grad_(x.requires_grad) for n, x in leaves.items()}
        fp8 = getattr(case, "fp8", "")
        original = case._replace(fp8="") if fp8 else case
        exact, _ = _run(bind_float64(original, *wide.values()), wide, dout)
        noise = 0 if dout is None else FLOAT64_NOISE * dout.double().norm().item()

        def distance(result: Tensor, right: Tensor) -> float | None:
            norm = right.norm().item()
            return None if norm <= noise else (result.to(right) - right).norm().item() / norm

        errors = {name: distance(result, exact[name]) for name, result in results.items()}
        if fp8:
            attainable = bind_float64(case, *wide.values()).forward()
            errors["inputs"] = distance(attainable, exact["out"])
            errors["kernel"] = distance(results["out"], attainable)
        if case.values.startswith("last-key-ahead"):  # v is one number, so each output should be it
            errors["not v"] = (results["out"] != leaves["v"][0, 0, 0, 0]).double().mean().item()
        return errors

    def _load(self, case: BenchmarkCase) -> tuple[BoundCall, dict[str, Tensor], Tensor | None]:
        # Blocks that are cut from the last case's would round the peak up by chance amounts.
        self.timers = {}
        torch.cuda.empty_cache()
        leaves = make_inputs(case, self.device)
        dout = leaves.pop("dout", None)
        # As in training, the forward has to keep what the backward needs.
        trains = "backward" in case.passes and "backward" in self.contender.passes
        call = self.bind(case, *(x.requires_grad_(trains) for x in leaves.values()))
        return call, leaves, dout if trains else None
