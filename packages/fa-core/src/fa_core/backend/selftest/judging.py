"""Inside the child process: how far a result may be from the exact one, and the log."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from fa_core.backend.call import FP8
from fa_core.backend.selftest.child import DECLINED_STATUS, MISMATCH_MARK, MISMATCH_STATUS

# Right results in bf16 differ from the exact ones by about 0.3% of their norm.
TOLERANCE = 0.01

Tensors = dict[str, Tensor]
AnyCase = TypeVar("AnyCase")


def run_cases(
    cases: Iterable[AnyCase], check: Callable[[AnyCase], Iterable[bool]], device: str
) -> int:
    """Return the exit status. `check` judges each run of a case, and a declined case has none."""
    if torch.device(device).index is not None:
        torch.cuda.set_device(device)  # or a context would take memory on GPU 0 too
    matches: list[bool] = []
    for case in cases:
        print(case, flush=True)  # first, so that a hang shows where it was
        torch.manual_seed(0)
        runs = list(check(case))
        if not runs:
            print("  declined", flush=True)
        matches += runs
    if not matches:
        return DECLINED_STATUS
    return 0 if all(matches) else MISMATCH_STATUS


def judge(errors: Mapping[str, float], exact: Collection[str]) -> bool:
    """Log the errors, and say whether all are small enough. NaN is not."""
    matches = all(error <= (0 if name in exact else TOLERANCE) for name, error in errors.items())
    figures = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    print(f"{'  ok: ' if matches else MISMATCH_MARK}{figures}", flush=True)
    return matches


def relative_error(actual: Tensor, expected: Tensor, dim: int | tuple[int, ...] = -1) -> Tensor:
    """The largest of the errors' norms over `dim`, each relative to the expected norm."""
    actual, expected = actual.double(), expected.double()
    # A row without keys has an lse of -inf on both sides.
    error = torch.linalg.vector_norm(torch.where(actual == expected, 0, actual - expected), dim=dim)
    size = torch.linalg.vector_norm(expected.nan_to_num(neginf=0), dim=dim)
    return torch.where(error == 0, 0, error / size).max()


def on_device(tensors: Tensors, device: str) -> Tensors:
    """Copies, since a call may write to them."""
    return {name: x.to(device, copy=True) for name, x in tensors.items()}


def in_float64(tensors: Tensors) -> Tensors:
    """FP8 stays, because its rounding is a part of what a call means."""
    wide = {n: x.double() for n, x in tensors.items() if x.is_floating_point() and x.dtype != FP8}
    return tensors | wide


def incoming_gradient(shape: tuple[int, ...], seed: int = 1) -> Tensor:
    """Rounded to bf16, so that a result of any dtype gets the same values."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
