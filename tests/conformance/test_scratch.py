"""Scratch memory stays bounded, and a call that is cut up to keep it so gives the same results."""

import pytest
import torch

import fa_core as fa
from fa_core import dispatch

from .harness import (
    assert_identical,
    boundaries,
    dense_inputs,
    packed_inputs,
    run,
    with_dlse,
    with_key_range,
    with_sinks,
)
from .harness.memory import fill_free_memory_with_nan

pytestmark = pytest.mark.needs("cuda")
MB = 1 << 20


def peak_bytes(call):
    call()  # cuBLAS and the like allocate at their first use
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_backward_of_many_short_sequences(backend, packed):
    shape = {"heads": 8, "kv_heads": 1, "dim": 128}
    if packed:
        inputs = packed_inputs(backend, list(range(40_001)), **shape)
    else:
        inputs = dense_inputs(backend, 40_000, 1, **shape)
    # The results, dQ in fp32, and the padding of one launch.
    allowed = 5 * inputs.q.nbytes + 130 * MB
    assert peak_bytes(lambda: run(backend, inputs, fill_with_nan=False)) < allowed


@pytest.mark.memcheck
@pytest.mark.parametrize("modified", [False, True], ids=["plain", "modified"])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_a_backward_in_several_launches(backend, monkeypatch, packed, modified):
    if packed:
        bounds = [7 + end for end in boundaries([70, 0, 1, 200, 33])]
        inputs = packed_inputs(backend, bounds, total_q=330, kv_heads=4)
    else:
        inputs = dense_inputs(backend, 5, 70, 150, kv_heads=4)
    inputs, options = with_dlse(with_sinks(with_key_range(inputs, "prefix_lm"))), {}
    if modified:
        bias = torch.randn(inputs.q.shape[-3], inputs.k.shape[-3], device=backend.device)
        inputs, options = inputs._replace(bias=bias.requires_grad_()), {"dropout_p": 0.3}
    torch.manual_seed(0)
    whole = run(backend, inputs, deterministic=True, **options)
    monkeypatch.setattr(f"{backend.package}._toolkit.attention.plan.max_sequences", lambda *_: 2)
    dispatch.cached_plan.cache_clear()  # or the call would repeat the one above
    torch.manual_seed(0)
    assert_identical(run(backend, inputs, deterministic=True, **options), whole)


def test_deterministic_decoding_of_a_large_batch(backend):
    q = torch.randn(1024, 4, 64, 128, dtype=torch.bfloat16, device=backend.device)
    cache = q.new_zeros(1, 8192, 8, 128).expand(1024, -1, -1, -1)
    lengths = q.new_full((1024,), 100, dtype=torch.int32)
    options = {"deterministic": True, "backend": backend.name}
    peak = peak_bytes(lambda: fa.attention_with_kvcache(q, cache, cache, lengths, **options))
    assert peak < q.nbytes + 270 * MB


@pytest.mark.memcheck
@pytest.mark.parametrize("round_rows", [20, 100, 300])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_decoding_in_several_rounds(backend, monkeypatch, packed, round_rows):
    q, k, v = dense_inputs(backend, 9, 2, 4096, dim=128)[:3]
    lengths = torch.tensor([100, 4096, 0, 1500, 3000, 50, 50, 2048, 7], device=backend.device)
    options = {"deterministic": True, "backend": backend.name, "return_lse": True}
    if packed:
        q = q.flatten(0, 1)
        options["cu_seqlens_q"] = lengths.new_tensor([1, 2, 6, 6, 7, 13, 14, 15, 16, 17])

    def results():
        fill_free_memory_with_nan(q.device)
        out, lse = fa.attention_with_kvcache(q, k, v, lengths, **options)
        return {"out": out, "lse": lse}

    at_once = results()
    split_kv = f"{backend.package}._toolkit.decode.split_kv"
    monkeypatch.setattr(f"{split_kv}.ROUND_BYTES", round_rows * 528)
    assert_identical(results(), at_once)
