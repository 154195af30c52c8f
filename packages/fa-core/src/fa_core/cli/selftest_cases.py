"""The self-test's child process: `python -m fa_core.cli.selftest_cases BACKEND DEVICE SUITE`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fa_core.api.attention import attention, attention_varlen, attention_with_kvcache, explain
from fa_core.api.block_mask import block_mask
from fa_core.backend import FP8
from fa_core.dispatch.registry import REFERENCE
from fa_core.dispatch.selftest import DECLINED_STATUS, MISMATCH_STATUS, Suite

# Right results in bf16 differ from the exact ones by about 0.3% of their norm.
_TOLERANCE = 0.01
_CACHES = ("k_cache", "v_cache")  # an append is a copy, so these must be exact
_HEADS, _KV_HEADS = 6, 2
_SCALES = {"k_scale": 0.5, "v_scale": 0.25}  # division by these is exact in any precision
_PREFILL = {"causal": True, "deterministic": True}  # only then does so small a one count as such

Tensors = dict[str, Tensor]
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype
    dim: int
    dim_v: int
    switches: tuple[str, ...] = ()  # "packed", or the names of tensor options
    options: dict[str, Any] = field(default_factory=dict)
    bias_dtype: torch.dtype = field(default=torch.float32, kw_only=True)

    def __str__(self) -> str:
        options = (f"{name}={value}" for name, value in self.options.items())
        dims = f"head dims {self.dim} and {self.dim_v}"
        return ", ".join((str(self.dtype), dims, *self.switches, *options))

    def tensors(self) -> Tensors:
        """The tensor arguments by name, on the CPU, with ragged edges."""
        batch = () if "packed" in self.switches else (2,)
        tensors = self._queries((*batch, 400), keys=230, columns=530) | self._keys(
            "k", "v", (*batch, 530)
        )
        if not batch:
            tensors["cu_seqlens_q"] = torch.tensor([0, 0, 130, 390])
            tensors["cu_seqlens_k"] = torch.tensor([0, 70, 300, 520])
        return tensors

    def results(self, tensors: Tensors, backend: str) -> Tensors:
        """Those that the backend offers: it may decline the backward, or the whole case."""
        names = [name for name in ("q", "k", "v", "sinks", "bias") if name in tensors]
        names = [name for name in names if tensors[name].is_floating_point()]
        leaves: Tensors = {name: tensors[name].detach().requires_grad_() for name in names}
        given: Arguments = {n: block_mask(x) if n == "mask" else x for n, x in tensors.items()}
        for arguments in (given | leaves, given):
            if explain(**arguments, **self.options, backend=backend).backend:
                break
        else:
            return {}
        attend: Callable[..., Any] = attention_varlen if "packed" in self.switches else attention
        with _same_dropout():
            out, lse = attend(**arguments, **self.options, return_lse=True, backend=backend)
        results = {"out": out.detach(), "lse": lse.detach()}
        if out.requires_grad:
            dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
            out.backward(dout.to(self.dtype).to(out))
            results |= {f"d{name}": x.grad for name, x in leaves.items() if x.grad is not None}
        return results

    def _queries(self, rows: tuple[int, ...], keys: int, columns: int) -> Tensors:
        tensors = {"q": torch.randn(*rows, _HEADS, self.dim).to(self.dtype)}
        if "sinks" in self.switches:
            tensors["sinks"] = torch.linspace(2, 5, _HEADS)
        if "bias" in self.switches:
            bias, is_mask = torch.randn(_HEADS, rows[-1], columns), self.bias_dtype == torch.bool
            tensors["bias"] = _blocks(*bias.shape) if is_mask else bias.to(self.bias_dtype)
        if "mask" in self.switches:
            tensors["mask"] = _blocks(_HEADS, rows[-1], columns)
        if "alibi_slopes" in self.switches:
            tensors["alibi_slopes"] = torch.linspace(0.001, 0.05, _HEADS)
        if "key_range" in self.switches:
            tensors["key_range"] = torch.randint(keys, (*rows, 2)).sort().values
        return tensors

    def _keys(self, k: str, v: str, rows: tuple[int, ...]) -> Tensors:
        dims = {k: self.dim, v: self.dim_v}
        return {x: torch.randn(*rows, _KV_HEADS, dim).to(self.dtype) for x, dim in dims.items()}


@dataclass(frozen=True)
class CacheCase(Case):
    """Three sequences that append a key for each query."""

    seq_q: int = 1  # unless packed
    page_size: int = 0  # for a dense cache
    fp8: tuple[str, ...] = ()  # the names of those tensors

    def __str__(self) -> str:
        pages = [f"pages of {self.page_size}"] if self.page_size else []
        return ", ".join((super().__str__(), *pages, *(f"FP8 {name}" for name in self.fp8)))

    def tensors(self) -> Tensors:
        rows = (160,) if "packed" in self.switches else (3, self.seq_q)
        tensors = self._queries(rows, keys=1500, columns=1600) | self._keys("k", "v", rows)
        tensors["cache_seqlens"] = torch.tensor([1500, 0, 207])
        if "packed" in self.switches:
            tensors["cu_seqlens_q"] = torch.tensor([0, 1, 150, 155])
        slots = (3, 1600)
        if self.page_size:
            slots = (3 * 1600 // self.page_size, self.page_size)
            tensors["page_table"] = torch.randperm(slots[0]).view(3, -1)
            tensors["page_table"][2, 1] = -1  # reads as zeros
        tensors |= self._keys("k_cache", "v_cache", slots)
        return tensors | {name: tensors[name].to(FP8) for name in self.fp8}

    def results(self, tensors: Tensors, backend: str) -> Tensors:
        arguments: Arguments = {**tensors, **self.options, "backend": backend}
        caches = {name: arguments.pop(name) for name in _CACHES}
        if not explain(**arguments | {"k": caches["k_cache"], "v": caches["v_cache"]}).backend:
            return {}
        out, lse = attention_with_kvcache(**caches, **arguments, return_lse=True)
        return {"out": out, "lse": lse, **caches}


# One for each family of kernels.
CASES: dict[Suite, tuple[Case, ...]] = {
    Suite.ATTENTION: (
        Case(torch.float16, 64, 64, ("packed",), {"window": (100, 20), "softcap": 5.0}),
        Case(torch.bfloat16, 128, 128, (), {"causal": True}),
        Case(torch.bfloat16, 128, 128, ("packed", "key_range", "sinks")),
        Case(torch.bfloat16, 104, 104, ("packed",), {"deterministic": True}),
        Case(torch.bfloat16, 256, 256, ("packed",), {"causal": True}),
    ),
    Suite.MODIFIERS: (
        Case(torch.float16, 64, 64, ("packed", "bias"), {"softcap": 5.0, "dropout_p": 0.2}),
        Case(torch.bfloat16, 128, 128, ("bias", "alibi_slopes"), {"causal": True}),
        Case(torch.bfloat16, 256, 256, ("packed", "alibi_slopes"), {"dropout_p": 0.1}),
        Case(torch.bfloat16, 64, 64, ("bias",), bias_dtype=torch.bfloat16),
    ),
    Suite.MASKS: (
        Case(torch.bfloat16, 128, 128, ("mask",)),
        Case(
            torch.float16,
            64,
            64,
            ("bias", "key_range"),
            {"deterministic": True},
            bias_dtype=torch.bool,
        ),
        Case(torch.bfloat16, 256, 256, ("mask", "bias"), {"dropout_p": 0.1}, bias_dtype=torch.bool),
    ),
    Suite.KV_CACHE: (
        CacheCase(torch.bfloat16, 128, 128),
        CacheCase(
            torch.float16,
            64,
            64,
            ("packed", "sinks", "bias", "alibi_slopes"),
            {"window": (100, 0), "softcap": 5.0},
            page_size=16,
        ),
        CacheCase(torch.bfloat16, 256, 256, ("key_range",), {"num_splits": 3}, 4, page_size=16),
        *(
            CacheCase(torch.bfloat16, 104, 104, ("packed",), _PREFILL, page_size=n)
            for n in (0, 5, 16)
        ),
    ),
    Suite.FP8: (
        CacheCase(torch.float16, 64, 64, (), _SCALES, fp8=_CACHES),
        CacheCase(
            torch.bfloat16, 128, 128, ("packed",), _SCALES | _PREFILL, page_size=16, fp8=_CACHES
        ),
        CacheCase(torch.bfloat16, 256, 256, (), _SCALES, 4, fp8=("q", "k", "v", *_CACHES)),
    ),
}


def _blocks(heads: int, rows: int, keys: int) -> Tensor:
    """A mask with cells of every kind."""
    kept = torch.rand(heads, rows // 100 + 1, keys // 150 + 1) < 0.5
    return kept.repeat_interleave(100, 1).repeat_interleave(150, 2)[:, :rows, :keys]


def _same_dropout() -> AbstractContextManager[object]:
    """The generators of a CPU and of a GPU would draw different seeds."""

    def seed(device: torch.device) -> Tensor:
        return torch.tensor([1, 2], dtype=torch.int32, device=device)

    return mock.patch("fa_core.ops.attention.draw_seed", seed)


def errors(case: Case, backend: str, device: str) -> dict[str, float]:
    """Each result's distance from the float64 reference on the CPU, relative to its norm."""
    torch.manual_seed(0)
    tensors = case.tensors()
    actual = case.results({name: x.to(device, copy=True) for name, x in tensors.items()}, backend)
    if not actual:
        return {}
    exact = {name: _in_float64(x) for name, x in tensors.items()}
    expected = case.results(exact, REFERENCE)
    return {x: _distance(x, actual[x].cpu().double(), expected[x].double()) for x in actual}


def _in_float64(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() and x.dtype != FP8 else x


def _distance(name: str, actual: Tensor, expected: Tensor) -> float:
    # A row without keys has an lse of -inf on both sides.
    difference = torch.where(actual == expected, 0, actual - expected)
    if name == "out":  # by its worst row: long sequences have small outputs, which the norm hides
        error, size = (x.flatten(-2).norm(dim=-1) for x in (difference, expected))
        return float(torch.where(error == 0, 0, error / size).max())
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
        within = (error <= (0 if name in _CACHES else _TOLERANCE) for name, error in found.items())
        matches.append(all(within))  # false for NaN
        figures = ", ".join(f"{name} {error:.1e}" for name, error in found.items())
        print(f"  {'ok' if matches[-1] else 'WRONG'}: {figures}", flush=True)
    if not matches:
        return DECLINED_STATUS
    return 0 if all(matches) else MISMATCH_STATUS


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
