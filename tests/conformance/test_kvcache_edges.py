"""A KV cache with nothing to do, with wrong indices, in another batch, and past 2^31 elements."""

import pytest
import torch

from .harness import assert_identical, with_sinks
from .harness.kvcache import (
    CACHES,
    assert_cache_matches,
    cache_inputs,
    check_cache,
    int32,
    run_cache,
    with_caches_spread,
)

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1

dense_or_paged = pytest.mark.parametrize("page_size", [None, 16], ids=["dense", "paged"])


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)


@dense_or_paged
@pytest.mark.parametrize(
    ("lengths", "seq_q", "sizes"),
    [
        pytest.param([], 1, {"capacity": 32}, id="no sequences"),
        pytest.param([], [], {"capacity": 32}, id="no packed sequences"),
        pytest.param([0, 20], 0, {"new": 3}, id="rows to append but no queries"),
        pytest.param([0, 20], [0, 0], {}, id="no packed queries"),
        pytest.param([0, 0], 2, {"new": 0}, id="no keys"),
        pytest.param([0, 0], 2, {"capacity": 0}, id="no capacity"),
        pytest.param([2, 0], 4, {"new": 0}, id="more queries than keys"),
    ],
)
def test_empty(backend, page_size, lengths, seq_q, sizes):
    inputs = cache_inputs(backend, lengths, seq_q, page_size=page_size, **sizes)
    check_cache(backend, inputs, causal=True)


@pytest.mark.parametrize("seq_q", [2, [1, 3]], ids=["dense", "packed"])
def test_without_capacity_lse_is_the_sink(backend, seq_q):
    check_cache(backend, with_sinks(cache_inputs(backend, [0, 0], seq_q, capacity=0)))


def between_guards(inputs):
    """Move the caches into larger tensors. Return the inputs, and the parts on either side."""
    guards = []

    def embed(cache):
        buffer = cache.new_full((len(cache) + 2, *cache.shape[1:]), torch.nan)
        guards.extend([buffer[0], buffer[-1]])
        return buffer[1:-1].copy_(cache)

    return inputs.map(embed, CACHES), guards


def check_within_bounds(backend, inputs, **options):
    inputs, guards = between_guards(inputs)
    check_cache(backend, inputs, **options)
    assert all(guard.isnan().all() for guard in guards)


@pytest.mark.memcheck
@dense_or_paged
@pytest.mark.parametrize("seq_q", [1, 5, [5, 1, 40, 2, 3, 1, 9, 7]], ids=["1", "5", "ragged"])
@pytest.mark.parametrize("new", [None, 0], ids=["append", "read"])
def test_lengths_and_appends_beyond_the_cache(backend, page_size, seq_q, new):
    lengths = [-1, 129, 126, 50, INT32_MAX, INT32_MIN, 128, 127]
    inputs = cache_inputs(backend, lengths, seq_q, new=new, capacity=128, page_size=page_size)
    check_within_bounds(backend, inputs, causal=True)


@pytest.mark.memcheck
@pytest.mark.parametrize("page_size", [1, 16, 256])
def test_pages_that_do_not_exist(backend, page_size):
    inputs = cache_inputs(backend, [600] * 5, 3, page_size=page_size)
    for entry, page in enumerate([-1, len(inputs.k_cache), INT32_MAX, INT32_MIN]):
        inputs.page_table[entry, entry % 2] = page  # reads as zeros
        inputs.page_table[entry, 601 // page_size] = page  # and a write is dropped
    check_within_bounds(backend, inputs, causal=True)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "cu_seqlens_q",
    [[0, 3, 20, 31], [4, 9, 9, 40], [0, 30, 10, 35], [-5, 10, 90, INT32_MAX]],
    ids=str,
)
def test_padding_rows_and_wrong_boundaries(backend, cu_seqlens_q):
    inputs = cache_inputs(backend, [5, 100, 33], [10, 10, 20], capacity=160, page_size=16)
    inputs = inputs._replace(cu_seqlens_q=int32(backend, cu_seqlens_q))
    check_within_bounds(backend, inputs, causal=True)


@dense_or_paged
def test_nan_in_one_sequence_reaches_no_other(backend, page_size):
    inputs = cache_inputs(backend, [70, 100, 33], [2, 3, 1], page_size=page_size)
    expected = run_cache(backend, inputs.cloned(), causal=True, deterministic=True)
    for new in (inputs.q, inputs.k, inputs.v):
        new[2:5] = torch.nan
    results = run_cache(backend, inputs, causal=True, deterministic=True)
    assert_identical(*(packed_rows(x, [0, 1, 5]) for x in (results, expected)))


def packed_rows(results, rows):
    return {"out": results["out"][rows], "lse": results["lse"][:, rows]}


def alone(inputs, entry):
    """The call for one sequence of the batch, on copies of the caches."""
    inputs, at = inputs.cloned(), slice(entry, entry + 1)
    rows = at if inputs.cu_seqlens_q is None else inputs.rows()[entry]
    per_sequence = ("cache_seqlens", *(CACHES if inputs.page_table is None else ["page_table"]))
    inputs = inputs.map(lambda x: x[at], per_sequence).map(lambda x: x[rows], ("q", "k", "v"))
    return inputs.map(lambda x: x[entry : entry + 2] - x[entry], ["cu_seqlens_q"])


@dense_or_paged
@pytest.mark.parametrize("seq_q", [1, 4])
@pytest.mark.parametrize("num_splits", [None, 3])
def test_a_request_gives_the_same_bits_alone_and_in_a_batch(backend, page_size, seq_q, num_splits):
    lengths = [backend.size(20_000, cpu=1500), 700, 3] + [130] * backend.size(200, cpu=2)
    inputs = cache_inputs(backend, lengths, seq_q, page_size=page_size, kv_heads=1)
    options = {"causal": True, "deterministic": True, "num_splits": num_splits}
    singles = [run_cache(backend, alone(inputs, entry), **options) for entry in range(3)]
    batch = check_cache(backend, inputs, **options)
    for entry, single in enumerate(singles):
        assert_identical(single, {name: x[entry : entry + 1] for name, x in batch.items()})


def test_a_request_gives_the_same_bits_alone_and_beside_a_prefill(backend):
    lengths, seq_q = [backend.size(20_000, cpu=1500), 0, 700], [1, backend.size(3000, cpu=200), 4]
    inputs = cache_inputs(backend, lengths, seq_q, page_size=16)
    options = {"causal": True, "deterministic": True}
    singles = [run_cache(backend, alone(inputs, entry), **options) for entry in range(3)]
    batch = check_cache(backend, inputs, **options)
    for rows, single in zip(inputs.rows(), singles, strict=True):
        assert_identical(single, packed_rows(batch, rows))


def test_the_same_bits_whatever_the_width_of_the_page_table(backend):
    # Servers cut the table to the longest sequence of the batch.
    inputs = cache_inputs(backend, [3000], capacity=backend.size(200_000, cpu=8000), page_size=16)
    narrow = inputs.cloned()._replace(page_table=inputs.page_table[:, :188])
    assert_identical(*(run_cache(backend, x, deterministic=True) for x in (narrow, inputs)))


@pytest.mark.usefixtures("most_of_the_gpu")
@dense_or_paged
def test_large_offsets(backend, page_size):
    """The caches are views that spread a few sequences or pages past 2^31 elements."""
    inputs = cache_inputs(backend, [300, 77, 290], 2, page_size=page_size, dim=128)
    spread = with_caches_spread(inputs, backend.size(2**32, cpu=2**21))
    results = run_cache(backend, spread, causal=True)
    assert_cache_matches(results, inputs, spread, causal=True)
