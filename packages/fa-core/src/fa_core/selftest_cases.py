"""The self-test's child process: `python -m fa_core.selftest_cases BACKEND DEVICE`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fa_core.api import attention, attention_varlen
from fa_core.selftest import MISMATCH_STATUS

# Right results in bf16 differ from the exact ones by about 0.3% of their norm.
_TOLERANCE = 0.01
_NAMES = ("out", "lse", "dq", "dk", "dv")
_BOUNDARIES = ([0, 0, 130, 390], [0, 70, 300, 520])


class Case(NamedTuple):
    dtype: torch.dtype
    dim: int
    dim_v: int
    packed: bool
    options: dict[str, Any]

    def __str__(self) -> str:
        layout = "packed" if self.packed else "dense"
        return f"{self.dtype}, head dims {self.dim} and {self.dim_v}, {layout}, {self.options}"


# One for each family of kernels, with ragged edges and a GQA group of 3.
CASES = (
    Case(torch.float16, 64, 64, True, {"window": (100, 20), "softcap": 5.0}),
    Case(torch.bfloat16, 128, 128, False, {"causal": True}),
    Case(torch.bfloat16, 104, 104, True, {"deterministic": True}),
    Case(torch.bfloat16, 256, 256, True, {"causal": True}),
)


def errors(case: Case, backend: str, device: str) -> list[float]:
    """Each result's distance from the float64 reference on the CPU, relative to its norm."""
    generator = torch.Generator().manual_seed(0)
    batch = () if case.packed else (2,)
    shapes = ((400, 6, case.dim), (530, 2, case.dim), (530, 2, case.dim_v), (400, 6, case.dim_v))
    tensors = [torch.randn(batch + shape, generator=generator).to(case.dtype) for shape in shapes]
    expected = _results(case, [x.double() for x in tensors], "reference")
    actual = _results(case, [x.to(device) for x in tensors], backend)
    return [_distance(x.cpu().double(), y) for x, y in zip(actual, expected, strict=True)]


def _results(case: Case, tensors: list[Tensor], backend: str) -> list[Tensor]:
    *inputs, dout = tensors
    inputs = [x.detach().requires_grad_() for x in inputs]
    bounds = [torch.tensor(x, device=dout.device) for x in _BOUNDARIES] if case.packed else []
    attend: Callable[..., Any] = attention_varlen if case.packed else attention
    out, lse = attend(*inputs, *bounds, return_lse=True, backend=backend, **case.options)
    return [out.detach(), lse.detach(), *torch.autograd.grad(out, inputs, dout)]


def _distance(actual: Tensor, expected: Tensor) -> float:
    # A row without keys has an lse of -inf on both sides.
    difference = torch.where(actual == expected, 0, actual - expected)
    return float(difference.norm() / expected.nan_to_num(neginf=0).norm())


def main(backend: str, device: str) -> int:
    status = 0
    for case in CASES:
        print(case, flush=True)  # first, so that a hang shows where it was
        found = errors(case, backend, device)
        matches = all(error <= _TOLERANCE for error in found)  # false for NaN
        figures = (f"{name} {error:.1e}" for name, error in zip(_NAMES, found, strict=True))
        print(f"  {'ok' if matches else 'WRONG'}: {', '.join(figures)}", flush=True)
        status = status if matches else MISMATCH_STATUS
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
