"""Prefill on a KV cache runs the backend's forward kernel, beside decoding requests in one call.

The other tests of a cache reach that kernel too, in the configs that route every prefill.
"""

import importlib

import pytest
import torch

from .harness import assert_identical, with_sinks
from .harness.inputs import boundaries
from .harness.kvcache import (
    CACHES,
    assert_cache_matches,
    cache_inputs,
    check_cache,
    int32,
    run_cache,
    with_cache_key_range,
    with_caches_spread,
)
from .test_kvcache_graphs import capture

pytestmark = pytest.mark.needs("kernels")

MODEL = {"heads": 32, "kv_heads": 8, "dim": 128}


@pytest.fixture
def planned(backend, monkeypatch):
    """A function that gives a column of the last call's table of requests."""
    toolkit = f"{backend.package}._toolkit.decode"
    plan_type = importlib.import_module(f"{toolkit}.plan").KvCachePlan
    layout = importlib.import_module(f"{toolkit}.split_kv").RequestTable
    columns = importlib.import_module(f"{toolkit}.call").RequestRow._fields
    load, tables = plan_type.load, []

    def recording(plan, variant):
        def launch(*arguments):
            tables.extend(x for x in arguments if getattr(x, "dtype", None) == torch.uint8)
            load(plan, variant)(*arguments)

        return launch

    def read(column, requests):
        rows = tables[-1][layout.row(0) : layout.row(requests)].view(torch.int32)
        return rows.view(requests, -1)[:, columns.index(column)].tolist()

    monkeypatch.setattr(plan_type, "load", recording)
    return read


@pytest.fixture
def routed(planned):
    """A function that says which requests of the last call the forward kernel had."""
    return lambda requests: [tiles > 0 for tiles in planned("tiles", requests)]


@pytest.mark.memcheck
@pytest.mark.parametrize("page_size", [None, 1, 7, 16, 48, 64, 256])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_chunks_on_every_kind_of_page(backend, routed, page_size, causal):
    inputs = cache_inputs(backend, [0, 333, 1025], 301, page_size=page_size, **MODEL)
    check_cache(backend, inputs, causal=causal)
    assert routed(3) == [True] * 3


@pytest.mark.parametrize("page_size", [None, 1, 16])
def test_a_mixed_batch(backend, routed, page_size):
    lengths, tokens = [5000, 700, 0, 40, 9000, 0, 17], [1, 450, 0, 1, 3, 259, 1]
    inputs = cache_inputs(backend, lengths, tokens, page_size=page_size, **MODEL)
    zero_filled = inputs.map(torch.nan_to_num, CACHES)
    results = check_cache(backend, inputs, causal=True)
    assert [routed(7)[i] for i in (0, 1, 4, 5)] == [False, True, False, True]
    assert_identical(results, run_cache(backend, zero_filled, causal=True))


@pytest.mark.parametrize("page_size", [None, 1, 16])
@pytest.mark.parametrize("factor", [1.0, 5.0], ids=["flat", "peaked"])
def test_a_chunk_after_many_keys_is_split(backend, planned, page_size, factor):
    inputs = cache_inputs(backend, [9001], 301, page_size=page_size, **MODEL)
    inputs = inputs._replace(q=inputs.q * factor)
    check_cache(backend, inputs, causal=True)
    assert planned("tiles", 1) > [0] and planned("splits", 1) > [1]
    check_cache(backend, inputs, causal=True, num_splits=1)
    assert planned("splits", 1) == [1]


def test_split_chunks_beside_decodes(backend, planned):
    lengths, tokens = [20_000, 30_000, 100, 0, 50], [280, 1, 1, 20, 0]
    inputs = cache_inputs(backend, lengths, tokens, page_size=16, **MODEL)
    check_cache(backend, inputs, causal=True)
    assert [tiles > 0 for tiles in planned("tiles", 2)] == [True, False]
    assert min(planned("splits", 2)) > 1


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("window", [(0, 0), (100, 0), (77, 30)], ids=str)
def test_pages_behind_a_window_may_be_freed(backend, routed, page_size, window):
    inputs = cache_inputs(backend, [901, 300], [400, 333], page_size=page_size, **MODEL)
    for entry, length in enumerate((901, 300)):
        inputs.page_table[entry, : (length - window[0]) // page_size] = -1
    check_cache(backend, inputs, window=window)
    assert routed(2) == [True] * 2


@pytest.mark.parametrize("factor", [3.0, 30.0])
def test_peaked_scores(backend, routed, factor):
    inputs = cache_inputs(backend, [1500, 3], [500, 300], page_size=16, **MODEL)
    check_cache(backend, inputs._replace(q=inputs.q * factor), causal=True)
    assert routed(2) == [True] * 2


@pytest.mark.parametrize(("dim", "dim_v"), [(64, 64), (192, 128), (256, 256)])
@pytest.mark.parametrize("page_size", [1, 16])
def test_head_dims(backend, routed, dim, dim_v, page_size):
    shape = {**MODEL, "dim": dim, "dim_v": dim_v, "page_size": page_size}
    check_cache(backend, cache_inputs(backend, [0, 777], 350, **shape), causal=True)
    assert routed(2) == [True] * 2


@pytest.mark.usefixtures("most_of_the_gpu")
@pytest.mark.parametrize("page_size", [7, 16])
def test_pages_beyond_16_gb(backend, routed, page_size):
    """From there on, an offset takes two of TMA's coordinates."""
    inputs = cache_inputs(backend, [300, 77], 200, page_size=page_size, **MODEL)
    spread = with_caches_spread(inputs, 5 * 2**31)
    assert_cache_matches(run_cache(backend, spread, causal=True), inputs, spread, causal=True)
    assert routed(2) == [True] * 2


def test_every_option(backend, routed):
    shape = {**MODEL, "page_size": 48, "dtype": torch.float16}
    inputs = cache_inputs(backend, [100, 900, 0], [500, 1, 222], **shape)
    inputs = with_sinks(with_cache_key_range(inputs, "prefix_lm"))
    check_cache(backend, inputs, window=(400, 3), scale=0.2, softcap=8.0)
    assert routed(3)[::2] == [True] * 2


@pytest.mark.parametrize("tokens", [1, 5, 20, 300])
def test_a_deterministic_request_does_not_depend_on_the_others(backend, tokens):
    together = cache_inputs(backend, [2000, 50, 4000], [tokens, 700, 1], page_size=16, **MODEL)
    alone = together.cloned().map(lambda x: x[:tokens], ("q", "k", "v"))
    alone = alone.map(lambda x: x[:1], ("cache_seqlens", "page_table"))
    alone = alone._replace(cu_seqlens_q=together.cu_seqlens_q[:2])
    results = check_cache(backend, together, causal=True, deterministic=True)
    own = {"out": results["out"][:tokens], "lse": results["lse"][:, :tokens]}
    assert_identical(run_cache(backend, alone, causal=True, deterministic=True), own)


def test_one_cuda_graph_serves_every_mix(backend):
    inputs = cache_inputs(backend, [3000] * 4, [200] * 4, capacity=3000, page_size=16, **MODEL)
    inputs.cache_seqlens.zero_()
    graph, results = capture(backend, inputs, causal=True)
    for lengths, tokens in [
        ([0, 0, 0, 0], [800, 0, 0, 0]),
        ([2999, 5, 1000, 64], [1, 1, 1, 1]),
        ([2500, 100, 0, 2000], [1, 790, 4, 5]),
        ([1000, 1000, 1000, 1000], [30, 30, 30, 30]),
    ]:
        inputs.cache_seqlens.copy_(int32(backend, lengths))
        inputs.cu_seqlens_q.copy_(int32(backend, boundaries(tokens)))
        before = inputs.cloned()
        graph.replay()
        assert_cache_matches(results, before, inputs, causal=True)
