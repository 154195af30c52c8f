"""`deterministic=True` is right, repeats bit for bit, and never waits for a tile that is masked."""

import pytest
import torch

from .harness import (
    MAIN_DIMS,
    assert_identical,
    boundaries,
    check,
    dense_inputs,
    packed_inputs,
    run,
    with_dlse,
    with_key_range,
    with_sinks,
)

main_dims = pytest.mark.parametrize("dim", MAIN_DIMS)


def check_repeats(backend, inputs, runs=5, **options):
    first = check(backend, inputs, deterministic=True, **options)
    for repeat in range(1, backend.size(runs, cpu=2)):
        again = run(backend, inputs, deterministic=True, **options)
        assert_identical(again, first, f"run {repeat} against the first; {inputs.describe()}")


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_thirty_runs(backend, causal):
    length = backend.size(2048, cpu=256)
    inputs = dense_inputs(backend, 2, length, heads=16, kv_heads=2, dim=128)
    check_repeats(backend, inputs, runs=30, causal=causal)


def many_tiles(backend, seq_q, seq_k, dim):
    batch, kv_heads = backend.size((5, 4), cpu=(1, 1))
    shape = {"heads": 2 * kv_heads, "kv_heads": kv_heads, "dim": dim}
    return dense_inputs(backend, batch, seq_q, seq_k, **shape)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(500, 900), (900, 500)])
@pytest.mark.parametrize("window", [(None, 0), (150, 40), (100, None)], ids=str)
@main_dims
def test_window(backend, dim, window, seq_q, seq_k):
    check_repeats(backend, many_tiles(backend, seq_q, seq_k, dim), window=window)


@main_dims
def test_more_key_tiles_in_one_head_than_multiprocessors(backend, dim):
    # Tiles that add into the same rows cannot all be resident, so the order of launch matters.
    seq_k = backend.size(40_000, cpu=3000)
    inputs = dense_inputs(backend, 1, 150, seq_k, heads=2, kv_heads=1, dim=dim)
    check_repeats(backend, inputs, causal=True)


@pytest.mark.parametrize(
    "pattern", ["packing", "scattered", "descending", "lone_far_rows", "empty_middle", "all_empty"]
)
@main_dims
def test_key_range(backend, dim, pattern):
    check_repeats(backend, with_key_range(many_tiles(backend, 600, 900, dim), pattern))


@pytest.mark.parametrize("window", [(None, 0), (90, 20)], ids=str)
@main_dims
def test_packed(backend, dim, window):
    repeats = backend.size(6, cpu=1)
    cu_q = boundaries([500, 0, 3, 130, 300] * repeats)
    cu_k = boundaries([500, 200, 700, 0, 90] * repeats)
    inputs = packed_inputs(backend, cu_q, cu_k, total_q=cu_q[-1] + 50, dim=dim)
    check_repeats(backend, inputs, window=window)


def test_gradient_of_sinks(backend):
    cu_seqlens = boundaries([400, 700] * backend.size(6, cpu=1))
    inputs = packed_inputs(backend, cu_seqlens, heads=6, dtype=torch.float16)
    inputs = with_dlse(with_sinks(with_key_range(inputs, "packing")))
    check_repeats(backend, inputs, causal=True, softcap=20.0)


@pytest.mark.parametrize("margin", [8, 10_000])
def test_free_multiprocessors_change_no_result(backend, margin):
    inputs = dense_inputs(backend, 2, backend.size(1500, cpu=150), dim=128)
    check(backend, inputs, causal=True, sm_margin=margin)
    options = {"causal": True, "deterministic": True}
    assert_identical(*(run(backend, inputs, sm_margin=x, **options) for x in (margin, 0)))
