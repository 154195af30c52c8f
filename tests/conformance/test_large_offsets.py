"""Inputs, outputs, gradients and workspaces addressed past 2^31 elements."""

import pytest
import torch

from .harness import Inputs, assert_matches, check, dense_inputs, run
from .harness.compare import locate

HEADS, DIM, LONG, SHORT = 16, 128, 512, 64
PARTS = 16


def run_dense(backend, inputs):
    return run(backend, inputs, causal=True)


def run_packed(backend, inputs):
    """The same sequences through `attention_varlen`, with the results in their dense shapes."""
    batch = len(inputs.q)
    sequence = torch.arange(batch + 1, dtype=torch.int32, device=backend.device)
    packed = inputs.map(lambda x: x.flatten(0, 1))._replace(
        cu_seqlens_q=sequence * inputs.q.shape[1], cu_seqlens_k=sequence * inputs.k.shape[1]
    )
    results = run(backend, packed, causal=True)
    lse = results.pop("lse").unflatten(1, (batch, -1)).transpose(0, 1)
    return {name: x.unflatten(0, (batch, -1)) for name, x in results.items()} | {"lse": lse}


def select(inputs, results, entries):
    return Inputs(*(x[entries] for x in inputs[:4])), {n: x[entries] for n, x in results.items()}


def check_against_parts(backend, run_batch, seq_q, kv_heads):
    # 3% past 2^31 elements in the tensors whose sequences are long and that have every head.
    batch = backend.size(2**31 // (LONG * HEADS * DIM) + 64, cpu=2)
    heads = backend.size(HEADS, cpu=2)
    shape = {"heads": heads, "kv_heads": min(heads, kv_heads), "dim": DIM}
    inputs = dense_inputs(backend, batch, seq_q, LONG, **shape)
    results = run_batch(backend, inputs)

    last_inputs, last_results = select(inputs, results, slice(-1, None))
    assert_matches(last_results, last_inputs, causal=True)

    step = max(1, batch // PARTS)
    for start in range(0, batch, step):
        part_inputs, part_results = select(inputs, results, slice(start, start + step))
        for name, expected in run_batch(backend, part_inputs).items():
            # The order of sums may differ between the runs, and so may the last bit.
            ulp = torch.finfo(inputs.q.dtype).eps * expected.abs().max()
            got = part_results[name]
            wrong = ~((got - expected).abs() <= ulp)
            if wrong.any():
                first = int(wrong.flatten(1).any(1).nonzero()[0])
                where = locate(name, *(x[first : first + 1] for x in (wrong, got, expected)))
                pytest.fail(f"{name} differs, first in sequence {start + first}\n{where}")


def check_huge_batch_stride(backend):
    inputs = dense_inputs(backend, 2, 200, dim=DIM)
    rows = inputs.q.new_empty(2, backend.size(2**31, cpu=2**20) + 8)
    sizes = [x[0].numel() for x in inputs[:4]]
    views = rows[:, : sum(sizes)].split(sizes, dim=1)
    spread = (view.view(x.shape).copy_(x) for view, x in zip(views, inputs[:4], strict=True))
    check(backend, Inputs(*spread), causal=True)


# One test, so that the tensors of a failed case are never alive beside those of the next.
@pytest.mark.usefixtures("most_of_the_gpu")
def test_large_offsets(backend):
    check_huge_batch_stride(backend)
    for run_batch in (run_dense, run_packed):
        for seq_q, kv_heads in [(LONG, 1), (SHORT, HEADS)]:  # first q is large, then k and v
            if backend.device == "cuda":
                torch.cuda.empty_cache()
            print(f"{run_batch.__name__}: {seq_q} queries, {kv_heads} KV heads")
            check_against_parts(backend, run_batch, seq_q, kv_heads)
