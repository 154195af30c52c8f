"""Calls that users have reported as broken in other attention libraries."""

import os
import subprocess
import sys

import pytest
import torch

from .harness import assert_matches, attend, check, dense_inputs, packed_inputs
from .harness.memory import fill_free_memory_with_nan


def check_sum_loss(backend, inputs, **options):
    """The call as people write it: no lse, and `out.sum()`, whose gradient has stride 0."""
    q, k, v = (x.detach().requires_grad_() for x in inputs[:3])
    fill_free_memory_with_nan(q.device)
    out = attend(backend.name, inputs._replace(q=q, k=k, v=v), return_lse=False, **options)
    out.sum().backward()
    results = {"out": out, "dq": q.grad, "dk": k.grad, "dv": v.grad}
    assert_matches(results, inputs._replace(dout=torch.ones_like(inputs.dout)), **options)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(8, 2, 64), (28, 4, 128)])
def test_eight_tokens_with_grouped_heads(backend, heads, kv_heads, dim, packed):
    shape = {"heads": heads, "kv_heads": kv_heads, "dim": dim}
    if packed:
        inputs = packed_inputs(backend, [0, 8], **shape)
    else:
        inputs = dense_inputs(backend, 1, 8, **shape)
    check_sum_loss(backend, inputs, causal=True)


def test_packed_images_with_dim_104(backend):
    length, heads = backend.size((3600, 16), cpu=(900, 2))
    inputs = packed_inputs(backend, [0, length, 2 * length], heads=heads, kv_heads=heads, dim=104)
    check_sum_loss(backend, inputs)


@pytest.mark.memcheck
def test_keys_without_queries(backend):
    cu_q, cu_k = [0, 0, 1208, 2048, 2048], [0, 2538, 4280, 5120, 8192]
    heads = backend.size(4, cpu=2)
    inputs = packed_inputs(backend, cu_q, cu_k, heads=heads, kv_heads=1, dim=256)
    results = check(backend, inputs, causal=True)
    for name in ("dk", "dv"):
        assert not results[name][:2538].any()
        assert not results[name][5120:].any()


@pytest.mark.needs("cuda")
def test_keys_without_queries_and_without_the_caching_allocator(backend, pytestconfig):
    # With an allocation for each tensor, a stray access faults and does not land in a neighbour.
    case = f"{__file__}::{test_keys_without_queries.__name__}"
    child = subprocess.run(
        [sys.executable, "-m", "pytest", case, f"--backend={backend.label}", "-q", "--tb=short"],
        cwd=pytestconfig.rootpath,
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "4"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert child.returncode == 0, child.stdout[-3000:] + child.stderr[-1000:]
