"""The self-test's child process: `python -m fa_core.selftest_cases BACKEND DEVICE SUITE`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fa_core.api import attention, attention_varlen, explain
from fa_core.registry import REFERENCE
from fa_core.selftest import DECLINED_STATUS, MISMATCH_STATUS, Suite

# Right results in bf16 differ from the exact ones by about 0.3% of their norm.
_TOLERANCE = 0.01
_HEADS, _KV_HEADS = 6, 2

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype
    dim: int
    dim_v: int
    switches: tuple[str, ...] = ()  # of "packed", "key_range" and "sinks"
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        options = (f"{name}={value}" for name, value in self.options.items())
        dims = f"head dims {self.dim} and {self.dim_v}"
        return ", ".join((str(self.dtype), dims, *self.switches, *options))

    def tensors(self) -> Tensors:
        """The tensor arguments by name, on the CPU, with ragged edges."""
        batch = () if "packed" in self.switches else (2,)
        tensors = self._queries((*batch, 400), keys=230) | self._keys("k", "v", (*batch, 530))
        if not batch:
            tensors["cu_seqlens_q"] = torch.tensor([0, 0, 130, 390])
            tensors["cu_seqlens_k"] = torch.tensor([0, 70, 300, 520])
        return tensors

    def results(self, tensors: Tensors, backend: str) -> Tensors:
        """Those that the backend offers: it may decline the backward, or the whole case."""
        names = [name for name in ("q", "k", "v", "sinks") if name in tensors]
        leaves = {name: tensors[name].detach().requires_grad_() for name in names}
        for arguments in (tensors | leaves, tensors):
            if explain(**arguments, **self.options, backend=backend).backend:
                break
        else:
            return {}
        attend: Callable[..., Any] = attention_varlen if "packed" in self.switches else attention
        out, lse = attend(**arguments, **self.options, return_lse=True, backend=backend)
        results = {"out": out.detach(), "lse": lse.detach()}
        if out.requires_grad:
            dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
            out.backward(dout.to(self.dtype).to(out))
            results |= {f"d{name}": x.grad for name, x in leaves.items() if x.grad is not None}
        return results

    def _queries(self, rows: tuple[int, ...], keys: int) -> Tensors:
        tensors = {"q": torch.randn(*rows, _HEADS, self.dim).to(self.dtype)}
        if "sinks" in self.switches:
            tensors["sinks"] = torch.linspace(2, 5, _HEADS)
        if "key_range" in self.switches:
            tensors["key_range"] = torch.randint(keys, (*rows, 2)).sort().values
        return tensors

    def _keys(self, k: str, v: str, rows: tuple[int, ...]) -> Tensors:
        dims = {k: self.dim, v: self.dim_v}
        return {x: torch.randn(*rows, _KV_HEADS, dim).to(self.dtype) for x, dim in dims.items()}


# One for each family of kernels.
CASES: dict[Suite, tuple[Case, ...]] = {
    Suite.ATTENTION: (
        Case(torch.float16, 64, 64, ("packed",), {"window": (100, 20), "softcap": 5.0}),
        Case(torch.bfloat16, 128, 128, (), {"causal": True}),
        Case(torch.bfloat16, 128, 128, ("packed", "key_range", "sinks")),
        Case(torch.bfloat16, 104, 104, ("packed",), {"deterministic": True}),
        Case(torch.bfloat16, 256, 256, ("packed",), {"causal": True}),
    ),
    Suite.KV_CACHE: (),
}


def errors(case: Case, backend: str, device: str) -> dict[str, float]:
    """Each result's distance from the float64 reference on the CPU, relative to its norm."""
    torch.manual_seed(0)
    tensors = case.tensors()
    actual = case.results({name: x.to(device, copy=True) for name, x in tensors.items()}, backend)
    if not actual:
        return {}
    exact = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    expected = case.results(exact, REFERENCE)
    return {name: _distance(x.cpu().double(), expected[name]) for name, x in actual.items()}


def _distance(actual: Tensor, expected: Tensor) -> float:
    # A row without keys has an lse of -inf on both sides.
    difference = torch.where(actual == expected, 0, actual - expected)
    return float(difference.norm() / expected.nan_to_num(neginf=0).norm())


def main(backend: str, device: str, suite: str) -> int:
    if torch.device(device).index is not None:
        torch.cuda.set_device(device)  # or a context would take memory on GPU 0 too
    matches = []
    for case in CASES[Suite(suite)]:
        print(case, flush=True)  # first, so that a hang shows where it was
        found = errors(case, backend, device)
        if not found:
            print("  declined", flush=True)
            continue
        matches.append(all(error <= _TOLERANCE for error in found.values()))  # false for NaN
        figures = ", ".join(f"{name} {error:.1e}" for name, error in found.items())
        print(f"  {'ok' if matches[-1] else 'WRONG'}: {figures}", flush=True)
    if not matches:
        return DECLINED_STATUS
    return 0 if all(matches) else MISMATCH_STATUS


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
