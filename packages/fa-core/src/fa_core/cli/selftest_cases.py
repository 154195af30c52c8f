"""The self-test's child process: `python -m fa_core.cli.selftest_cases BACKEND SUITE DEVICE`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fa_core import dispatch
from fa_core.api.attention import attention, attention_varlen, attention_with_kvcache, explain
from fa_core.api.block_mask import block_mask
from fa_core.backend import FP8, Device, Kernel, Problem, compile_ahead
from fa_core.backend.selftest import judging
from fa_core.backend.selftest.judging import Tensors
from fa_core.cli import selftest_inputs as inputs
from fa_core.cli.selftest_inputs import HEADS, KV_HEADS
from fa_core.dispatch.registry import REFERENCE
from fa_core.dispatch.selftest import Suite

_CACHES = ("k_cache", "v_cache")  # an append is a copy, so these must be exact
_SCALES = {"k_scale": 0.5, "v_scale": 0.25}  # division by these is exact in any precision
_PREFILL = {"causal": True, "deterministic": True}  # only then does so small a one count as such
_CHOSEN_KEYS = 70
_CU_SEQLENS_Q, _CU_SEQLENS_K = (0, 0, 130, 390), (0, 70, 300, 520)

# No kernel of ours has larger tiles, or larger splits of a deterministic decode's keys.
_TILE_ROWS, _TILE_KEYS, _SPLIT_KEYS = 256, 128, 512

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype
    dim: int
    dim_v: int
    switches: tuple[str, ...] = ()  # "packed", "latent", or the names of tensor options
    options: dict[str, Any] = field(default_factory=dict)
    bias_dtype: torch.dtype = field(default=torch.float32, kw_only=True)

    def __str__(self) -> str:
        options = (f"{name}={value}" for name, value in self.options.items())
        dims = f"head dims {self.dim} and {self.dim_v}"
        return ", ".join((str(self.dtype), dims, *self.switches, *options))

    @property
    def is_crowded(self) -> bool:
        """Whether it runs again with many tiles. Dropout would treat each copy differently."""
        return "dropout_p" not in self.options

    @property
    def tiles(self) -> int:
        """The fewest that the forward or the backward has."""
        queries, keys = [400] * 2, [530] * 2
        if "packed" in self.switches:
            queries, keys = _lengths(_CU_SEQLENS_Q), _lengths(_CU_SEQLENS_K)
        return min(_query_tiles(queries), KV_HEADS * sum(-(-n // _TILE_KEYS) for n in keys))

    def tensors(self) -> Tensors:
        """The tensor arguments by name, on the CPU, with ragged edges."""
        batch = () if "packed" in self.switches else (2,)
        tensors = self._queries((*batch, 400), keys=230, columns=530) | self._keys(
            "k", "v", (*batch, 530)
        )
        if not batch:
            tensors["cu_seqlens_q"] = torch.tensor(_CU_SEQLENS_Q)
            tensors["cu_seqlens_k"] = torch.tensor(_CU_SEQLENS_K)
        return tensors

    def results(self, tensors: Tensors, backend: str) -> Tensors:
        """Those that the backend offers: it may decline the backward, or the whole case."""
        names = [name for name in ("q", "k", "v", "sinks", "bias") if name in tensors]
        names = [name for name in names if tensors[name].is_floating_point()]
        leaves: Tensors = {name: tensors[name].detach().requires_grad_() for name in names}
        given: Arguments = {n: block_mask(x) if n == "mask" else x for n, x in tensors.items()}
        given |= self._latent("v")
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
            dout = judging.incoming_gradient(out[..., :HEADS, :].shape).to(out)
            out.backward(inputs.repeat_heads("dout", dout, out.shape[-2] // HEADS))
            results |= {f"d{name}": x.grad for name, x in leaves.items() if x.grad is not None}
        return results

    def _queries(self, rows: tuple[int, ...], keys: int, columns: int) -> Tensors:
        tensors = {"q": inputs.peaked_queries(rows, self.dim).to(self.dtype)}
        if "sinks" in self.switches:
            tensors["sinks"] = torch.linspace(2, 5, HEADS)
        if "bias" in self.switches:
            bias, is_mask = torch.randn(HEADS, rows[-1], columns), self.bias_dtype == torch.bool
            tensors["bias"] = _blocks(*bias.shape) if is_mask else bias.to(self.bias_dtype)
        if "mask" in self.switches:
            tensors["mask"] = _blocks(HEADS, rows[-1], columns)
        if "alibi_slopes" in self.switches:
            tensors["alibi_slopes"] = torch.linspace(0.001, 0.05, HEADS)
        if "key_range" in self.switches:
            tensors["key_range"] = torch.randint(keys, (*rows, 2)).sort().values
        if "key_indices" in self.switches:  # with repeats, and entries outside the sequence
            tensors["key_indices"] = torch.randint(-1, keys + 9, (*rows, KV_HEADS, _CHOSEN_KEYS))
        return tensors

    def _latent(self, values: str) -> Arguments:
        return {values: None, "dim_v": self.dim_v} if "latent" in self.switches else {}

    def _keys(self, k: str, v: str, rows: tuple[int, ...]) -> Tensors:
        drawn = {k: inputs.spiked_keys(rows, self.dim)}
        if "latent" not in self.switches:
            drawn[v] = torch.randn(*rows, KV_HEADS, self.dim_v)
        return {name: x.to(self.dtype) for name, x in drawn.items()}


@dataclass(frozen=True)
class CacheCase(Case):
    """Sequences that append a key for each query."""

    seq_q: int = 1  # unless packed
    page_size: int = 0  # for a dense cache
    fp8: tuple[str, ...] = ()  # the names of those tensors
    _: KW_ONLY
    cached: tuple[int, ...] = (1500, 0, 207)  # each sequence's keys
    capacity: int = 1600
    cu_seqlens_q: tuple[int, ...] = (0, 1, 150, 155)
    crowded: bool = False  # copies of a cache that is mostly idle would take too much memory

    def __str__(self) -> str:
        pages = [f"pages of {self.page_size}"] if self.page_size else []
        fp8 = (f"FP8 {name}" for name in self.fp8)
        queries = [f"{self.seq_q} queries"] if self.seq_q > 1 else []
        return ", ".join((super().__str__(), *queries, f"{self.capacity} slots", *pages, *fp8))

    @property
    def is_crowded(self) -> bool:
        return self.crowded

    @property
    def tiles(self) -> int:
        """Of a prefill, or with one query of a deterministic decode."""
        if "packed" in self.switches:
            return _query_tiles([n for n in _lengths(self.cu_seqlens_q) if n > 1])
        if self.seq_q > 1:
            return _query_tiles([self.seq_q] * len(self.cached))
        return KV_HEADS * sum(n // _SPLIT_KEYS for n in self.cached)

    def tensors(self) -> Tensors:
        batch = len(self.cached)
        rows = (self.cu_seqlens_q[-1] + 5,) if "packed" in self.switches else (batch, self.seq_q)
        tensors = self._queries(rows, max(self.cached), self.capacity) | self._keys("k", "v", rows)
        tensors["cache_seqlens"] = torch.tensor(self.cached)
        if "packed" in self.switches:
            tensors["cu_seqlens_q"] = torch.tensor(self.cu_seqlens_q)
        slots = (batch, self.capacity)
        if self.page_size:
            slots = (batch * self.capacity // self.page_size, self.page_size)
            tensors["page_table"] = torch.randperm(slots[0]).view(batch, -1)
            tensors["page_table"][-1, 1] = -1  # reads as zeros
        tensors |= self._keys("k_cache", "v_cache", slots)
        return tensors | {name: tensors[name].to(FP8) for name in self.fp8}

    def results(self, tensors: Tensors, backend: str) -> Tensors:
        arguments = {**tensors, **self._latent("v_cache"), **self.options, "backend": backend}
        caches = {name: arguments.pop(name) for name in _CACHES}
        if not explain(**arguments | {"k": caches["k_cache"], "v": caches["v_cache"]}).backend:
            return {}
        out, lse = attention_with_kvcache(**caches, **arguments, return_lse=True)
        return {"out": out, "lse": lse} | {name: x for name, x in caches.items() if x is not None}


_LONG_DECODE: Arguments = {"cached": (8100,), "capacity": 8192, "crowded": True}
_LONG_PREFILL: Arguments = {
    "cached": (400, 0, 207),
    "capacity": 720,
    "cu_seqlens_q": (0, 1, 601, 901),
    "crowded": True,
}

# Compiling takes most of a suite's time, so a case is cheap if it has another's dtype, head dims
# and switches.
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
        *(CacheCase(torch.bfloat16, 104, 104, ("packed",), _PREFILL, page_size=n) for n in (5, 16)),
        CacheCase(torch.bfloat16, 128, 128, (), {"deterministic": True}, **_LONG_DECODE),
        CacheCase(torch.bfloat16, 128, 128, (), _PREFILL, 300, **_LONG_PREFILL),
        *(
            CacheCase(torch.bfloat16, 104, 104, ("packed",), _PREFILL, page_size=n, **_LONG_PREFILL)
            for n in (5, 16)
        ),
    ),
    Suite.FP8: (
        CacheCase(torch.float16, 64, 64, (), _SCALES, fp8=_CACHES),
        CacheCase(
            torch.bfloat16, 128, 128, ("packed",), _SCALES | _PREFILL, page_size=16, fp8=_CACHES
        ),
        CacheCase(torch.bfloat16, 256, 256, (), _SCALES, 4, fp8=("q", "k", "v", *_CACHES)),
        CacheCase(
            torch.bfloat16,
            128,
            128,
            ("packed",),
            _SCALES | _PREFILL,
            page_size=16,
            fp8=_CACHES,
            **_LONG_PREFILL,
        ),
    ),
    Suite.WIDE: (
        Case(torch.bfloat16, 512, 512, (), {"causal": True}),
        Case(
            torch.float16,
            320,
            264,
            ("packed", "key_range", "sinks", "bias"),
            {"softcap": 5.0},
            bias_dtype=torch.bool,
        ),
        Case(torch.bfloat16, 576, 512, ("packed", "latent"), {"window": (100, 20)}),
        CacheCase(torch.bfloat16, 576, 512, ("packed", "latent"), {"causal": True}, page_size=5),
    ),
    Suite.KEY_INDICES: (
        Case(torch.bfloat16, 576, 512, ("packed", "latent", "key_indices"), {"causal": True}),
        Case(torch.float16, 104, 128, ("key_indices", "sinks")),
        CacheCase(torch.bfloat16, 576, 512, ("latent", "key_indices"), {}, 2, page_size=16),
    ),
}


def _lengths(boundaries: tuple[int, ...]) -> list[int]:
    return [end - start for start, end in pairwise(boundaries)]


def _query_tiles(lengths: list[int]) -> int:
    """A tile holds rows of all the heads of one KV head."""
    return KV_HEADS * sum(-(-n * (HEADS // KV_HEADS) // _TILE_ROWS) for n in lengths)


def _blocks(heads: int, rows: int, keys: int) -> Tensor:
    """A mask with cells of every kind."""
    kept = torch.rand(heads, rows // 100 + 1, keys // 150 + 1) < 0.5
    return kept.repeat_interleave(100, 1).repeat_interleave(150, 2)[:, :rows, :keys]


def _same_dropout() -> AbstractContextManager[object]:
    """The generators of a CPU and of a GPU would draw different seeds."""

    def seed(device: torch.device) -> Tensor:
        return torch.tensor([1, 2], dtype=torch.int32, device=device)

    return mock.patch("fa_core.ops.attention.draw_seed", seed)


def errors(case: Case, backend: str, device: str) -> Iterator[dict[str, float]]:
    """Each result's distance from the float64 reference on the CPU, for each run of the case."""
    tensors = case.tensors()
    actual = case.results(judging.on_device(tensors, device), backend)
    if not actual:
        return
    expected = judging.on_device(case.results(judging.in_float64(tensors), REFERENCE), device)
    yield {name: _distance(name, x, expected[name]) for name, x in actual.items()}

    copies = inputs.copies_to_crowd(device, case.tiles) if case.is_crowded else 1
    if copies > 1:
        print(f"  with {copies} copies of the heads", flush=True)
        many = {name: inputs.repeat_heads(name, x, copies) for name, x in tensors.items()}
        actual = case.results(judging.on_device(many, device), backend)
        yield {name: _distance(name, x, expected[name]) for name, x in actual.items()}


def _distance(name: str, actual: Tensor, expected: Tensor) -> float:
    """The worst of any KV head in any copy: peaked heads have large results, which hide others."""
    axis = inputs.head_axis(name)
    assert axis is not None

    def pieces(x: Tensor) -> Tensor:
        if name == "out":  # by row too, since long sequences have small outputs
            return x.reshape(-1, x.shape[-2:].numel() // KV_HEADS)
        # A sink's gradient is one sum, which may be small by chance.
        return x.movedim(axis, 0).reshape(1 if name == "dsinks" else KV_HEADS, -1)

    copies, exact = actual.split(expected.shape[axis], axis), pieces(expected.double())
    return float(
        torch.stack([judging.relative_error(pieces(x.double()), exact) for x in copies]).max()
    )


def kernels(suite: Suite, backend: str, target: Device) -> list[Kernel]:
    """All that the suite's calls may launch."""
    found: list[Kernel] = []
    for case in CASES[suite]:
        served = (x for x in _problems(case) if dispatch.choose(x, target, backend).backend)
        if problem := next(served, None):
            found += dispatch.plan(problem, target, backend).kernels()
    return list(dict.fromkeys(found))


def _problems(case: Case) -> list[Problem]:
    """Those that it asks a backend for in turn, if each is declined."""
    with mock.patch.object(dispatch, "explain", return_value=mock.Mock(backend=None)) as asked:
        case.results(case.tensors(), REFERENCE)
    return [call.args[0] for call in asked.call_args_list]


def main(backend: str, device: str, suite: str) -> int:
    def check(case: Case) -> Iterator[bool]:
        return (judging.judge(found, exact=_CACHES) for found in errors(case, backend, device))

    if (target := Device.of(torch.device(device))).type == "cuda":
        compile_ahead(kernels(Suite(suite), backend, target)[1:])  # the first case compiles that
    return judging.run_cases(CASES[Suite(suite)], check, device)


if __name__ == "__main__":
    sys.exit(main(backend=sys.argv[1], suite=sys.argv[2], device=sys.argv[3]))
