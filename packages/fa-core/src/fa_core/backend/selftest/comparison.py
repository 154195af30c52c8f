"""A case of a package's suite."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from fa_core.backend.compiler import Kernel
from fa_core.backend.selftest import judging
from fa_core.backend.selftest.judging import Tensors


@dataclass(frozen=True)
class Comparison:
    """Compares a call on the device with the same call in float64 on the CPU.

    Args:
        title: Its line in the report.
        function: Takes the tensors and the options by name.
        tensors: Draws the tensor arguments on the CPU, from the global generator.
        options: The other arguments.
        returns: A name for each tensor that the function returns.
        updates: The arguments that it changes in place. Without any, the gradients of all float
            arguments are compared too.
        exact: The results that are copies, and so may have no error at all.
        kernels: Gives those that it launches on a target, such as `sm_90a`. A suite's then compile
            side by side.
    """

    title: str
    function: Callable[..., Any]
    tensors: Callable[[], dict[str, Tensor]]
    options: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    returns: tuple[str, ...] = ("out",)
    updates: tuple[str, ...] = ()
    exact: tuple[str, ...] = ()
    kernels: Callable[[str], Iterable[Kernel]] | None = None

    def __str__(self) -> str:
        return self.title

    def check(self, device: str) -> bool:
        """Print each result's error, and say whether all are within the tolerance."""
        return judging.judge(self.errors(device), self.exact)

    def errors(self, device: str) -> dict[str, float]:
        """Each result's distance from the exact one, relative to its norm."""
        tensors = self.tensors()
        actual = self._results(judging.on_device(tensors, device))
        expected = self._results(judging.in_float64(tensors))
        return {
            name: float(judging.relative_error(actual[name].cpu().flatten(), x.flatten()))
            for name, x in expected.items()
        }

    def _results(self, tensors: Tensors) -> Tensors:
        floats = {name: x for name, x in tensors.items() if x.is_floating_point()}
        leaves = {} if self.updates else {name: x.requires_grad_() for name, x in floats.items()}
        returned = self.function(**tensors, **self.options)
        outputs = [returned] if isinstance(returned, Tensor) else list(returned)
        results = {name: x.detach() for name, x in zip(self.returns, outputs, strict=True)}
        if leaves:
            incoming = [
                judging.incoming_gradient(x.shape, seed).to(x) for seed, x in enumerate(outputs, 1)
            ]
            gradients = torch.autograd.grad(outputs, list(leaves.values()), incoming)
            results |= {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
        return results | {name: tensors[name] for name in self.updates}
