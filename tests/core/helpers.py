"""Inputs and stand-ins that the tests of fa-core share."""

import subprocess
import sys
from dataclasses import dataclass, field
from importlib import metadata
from types import SimpleNamespace

import torch

from fa_core import dispatch, reference
from fa_core.backend import API_VERSION, FP8, Backend, Device, Plan, Problem
from fa_core.backend.call import FEATURES
from fa_core.backend.selftest import admission, verdicts
from fa_core.dispatch import registry

HOPPER = Device("cuda", (9, 0))


def dense(seq_q=5, seq_k=7, *, batch=2, heads=4, kv_heads=2, dim=8, dim_v=6, **options):
    shapes = [(seq_q, heads, dim), (seq_k, kv_heads, dim), (seq_k, kv_heads, dim_v)]
    return [torch.randn(batch, *shape, **options) for shape in shapes]


def packed(total_q=12, total_k=14, *, heads=4, kv_heads=2, dim=8, dim_v=6, **options):
    shapes = [(total_q, heads, dim), (total_k, kv_heads, dim), (total_k, kv_heads, dim_v)]
    return [torch.randn(shape, **options) for shape in shapes]


def fp8(tensors):
    return [x.to(FP8) for x in tensors]


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def cache_call(dtype=torch.float32):
    """The tensors of one decode step, the same on every call."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 4, 8), (9, 2, 8), (9, 2, 6), (1, 2, 8), (1, 2, 6)]
    q, k_cache, v_cache, k, v = (torch.randn(2, *x, generator=generator).to(dtype) for x in shapes)
    caches = {"k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": int32(3, 5)}
    return {"q": q, **caches, "k": k, "v": v}


def forget():
    """Drop what a new process would not know."""
    registry.entry_points.cache_clear()
    dispatch.cached_plan.cache_clear()
    verdicts._in_use.clear()
    admission._warned.clear()
    metadata.MetadataPathFinder().invalidate_caches()


def run_python(code):
    """Run code in a new process and return what it printed."""
    return subprocess.check_output([sys.executable, "-c", code], text=True)


@dataclass(frozen=True)
class FakeKernel:
    name: str
    cache: set = field(compare=False)

    def ensure_cached(self):
        missing = self.name not in self.cache
        self.cache.add(self.name)
        return missing

    def compile(self):
        self.cache.add(self.name)
        return SimpleNamespace(ptx=f"// {self.name}")


class FakeBackend(Backend):
    """Records what reaches it, and computes with the reference."""

    api_version = API_VERSION
    features = FEATURES

    def __init__(self, priority=1, decline=lambda problem, device: None, proven=True):
        self.priority, self.decline = priority, decline
        self.is_proven = lambda problem, device: proven
        self.problems, self.forwards, self.backwards, self.cache = [], [], [], set()

    def plan(self, problem, device):
        self.problems.append(problem)
        return FakePlan(self, problem, device)


@dataclass
class FakePlan(Plan):
    backend: FakeBackend
    problem: Problem
    device: Device

    def forward(self, call):
        self.backend.forwards.append(call)
        return reference.backend.plan(self.problem, self.device).forward(call)

    def backward(self, call, results, dout, dlse):
        self.backend.backwards.append(
            SimpleNamespace(call=call, results=results, dout=dout, dlse=dlse)
        )
        return reference.backend.plan(self.problem, self.device).backward(call, results, dout, dlse)

    def kernels(self):
        has = self.problem.has
        if has("kv_cache"):
            return [FakeKernel(f"cache-{has('packed'):d}{has('paged'):d}", self.backend.cache)]
        passes = ["forward", "backward"] if has("backward") else ["forward"]
        variant = f"{self.problem.head_dim}-{has('packed'):d}{has('window'):d}-{self.device.arch}"
        return [FakeKernel(f"{name}-{variant}", self.backend.cache) for name in passes]

    def describe(self):
        return "a fake cache plan" if self.problem.has("kv_cache") else "a fake plan"


def like_a_gpu_backend(problem, device):
    if problem.dtype not in (torch.bfloat16, torch.float16):
        return "the dtype must be bf16 or fp16"
    return "the head dim must be at most 256" if problem.head_dim > 256 else None


@dataclass
class LoggedPlan(Plan):
    """Notes the passes of another plan, and that their tensors have memory, as kernels need."""

    plan: Plan
    log: list

    def forward(self, call):
        self._note("forward", *call)
        return self.plan.forward(call)

    def backward(self, call, results, dout, dlse):
        self._note("backward", *call, *results, dout, dlse)
        return self.plan.backward(call, results, dout, dlse)

    def _note(self, name, *values):
        assert all(x.data_ptr() for x in values if isinstance(x, torch.Tensor))
        self.log.append(name)
