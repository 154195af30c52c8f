"""A KV cache under `opcheck`, `torch.compile`, CUDA graphs and streams."""

import pytest
import torch

from .harness import assert_identical, with_sinks
from .harness.kvcache import (
    assert_cache_matches,
    assert_same_tensors,
    attend_cache,
    cache_inputs,
    check_cache,
    int32,
    run_cache,
    with_cache_key_range,
)
from .test_compile import CustomOpCalls
from .test_dispatch import loaded_kernel_count
from .test_streams import overwrite, synchronising_is_an_error

CAUSAL = {"causal": True, "deterministic": True}


def dense_case(backend, lengths=(0, 90, 300), **sizes):
    return cache_inputs(backend, list(lengths), **sizes), CAUSAL


def read_only_case(backend, lengths=(0, 90, 300), **sizes):
    return cache_inputs(backend, list(lengths), 2, new=0, page_size=16, **sizes), CAUSAL


def every_option_case(backend, lengths=(0, 90, 300), **sizes):
    seq_q = [20] + [1] * (len(lengths) - 1)
    shape = {"page_size": 48, "dim": 128, "dtype": torch.float16, **sizes}
    inputs = with_cache_key_range(cache_inputs(backend, list(lengths), seq_q, **shape), "prefix_lm")
    return with_sinks(inputs), {"window": (200, 0), "softcap": 8.0, "deterministic": True}


every_case = pytest.mark.parametrize("make_case", [dense_case, read_only_case, every_option_case])


@every_case
def test_opcheck(backend, make_case):
    inputs, options = make_case(backend)
    with CustomOpCalls() as recorder:  # opcheck takes NaN in an input for a write to it
        attend_cache(backend.name, inputs.map(torch.nan_to_num), **options)
    ((op, args, kwargs),) = recorder.calls
    assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}


@every_case
def test_one_dynamic_graph_serves_every_batch_and_capacity(backend, make_case):
    torch.compiler.reset()
    name, (_, options) = backend.name, make_case(backend)
    compiled = torch.compile(
        lambda inputs: attend_cache(name, inputs, **options),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    for stance, lengths in [("default", (0, 90, 300, 4, 5)), ("fail_on_recompile", (7, 500, 1))]:
        inputs, _ = make_case(backend, lengths)
        eager = inputs.cloned()
        with torch.compiler.set_stance(stance):
            results = compiled(inputs)
        assert_identical(results, run_cache(backend, eager, **options))
        assert_same_tensors(inputs, eager)


def capture(backend, inputs, **options):
    run_cache(backend, inputs.cloned(), **options)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = attend_cache(backend.name, inputs, **options)
    return graph, results


@pytest.mark.needs("cuda")
@pytest.mark.parametrize("page_size", [None, 16], ids=["dense", "paged"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_one_cuda_graph_replays_as_the_lengths_grow(backend, page_size, deterministic):
    inputs = cache_inputs(backend, [9000] * 3, capacity=9000, page_size=page_size, dim=128)
    inputs.cache_seqlens.copy_(int32(backend, [0, 1, 14]))
    graph, results = capture(backend, inputs, causal=True, deterministic=deterministic)
    for growth in ([0, 0, 0], [1, 1, 1], [1, 1, 1], [125, 600, 1], [1, 8000, 240]):
        inputs.cache_seqlens.add_(int32(backend, growth))
        for new in (inputs.q, inputs.k, inputs.v):
            new.normal_()
        before = inputs.cloned()
        graph.replay()
        assert_cache_matches(results, before, inputs, causal=True)


@pytest.mark.needs("cuda")
def test_a_cuda_graph_replays_on_new_pages_and_boundaries(backend):
    inputs, options = every_option_case(backend, capacity=960)
    graph, results = capture(backend, inputs, **options)
    for seed, cu_seqlens_q in [(1, [0, 1, 2, 22]), (2, [0, 0, 9, 15])]:
        eager, _ = every_option_case(backend, (900, 0, 47), capacity=960, seed=seed)
        eager = eager._replace(cu_seqlens_q=int32(backend, cu_seqlens_q))
        overwrite(inputs, eager)
        graph.replay()
        assert_identical(results, run_cache(backend, eager, **options))
        assert_same_tensors(inputs, eager)


@pytest.mark.needs("cuda")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@every_case
def test_no_host_sync(backend, make_case, monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    inputs, options = make_case(backend)
    before = inputs.cloned()
    with synchronising_is_an_error():
        results = attend_cache(backend.name, inputs, **options)
    assert_cache_matches(results, before, inputs, **options)


@pytest.mark.needs("cuda")
def test_side_stream(backend):
    inputs, options = dense_case(backend, (0, 90, 5000))
    eager, late = inputs.cloned(), inputs.map(torch.zeros_like)
    expected = run_cache(backend, eager, **options)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run_cache(backend, inputs.cloned(), **options)  # stocks this stream's pool
        # A kernel launched on any other stream would run before its inputs arrive.
        torch.cuda._sleep(200_000_000)
        overwrite(late, inputs)
        results = attend_cache(backend.name, late, **options)
    torch.cuda.synchronize()
    assert_identical(results, expected)
    assert_same_tensors(late, eager)


@pytest.mark.needs("cuda")
@pytest.mark.parametrize("page_size", [None, 16], ids=["dense", "paged"])
def test_an_aligned_cache_is_not_copied(backend, page_size):
    inputs = cache_inputs(backend, [60_000, 5], page_size=page_size, dim=128)
    attend_cache(backend.name, inputs)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    attend_cache(backend.name, inputs)
    assert torch.cuda.max_memory_allocated() - held < inputs.k_cache.nbytes // 2


@pytest.mark.needs("cuda")
def test_new_lengths_and_capacities_never_compile(backend):
    check_cache(backend, cache_inputs(backend, [5, 300], page_size=16), causal=True)
    loaded = loaded_kernel_count()
    for lengths in ([0], [30_000], [100] * 300):
        run_cache(backend, cache_inputs(backend, lengths, page_size=16), causal=True)
        assert loaded_kernel_count() == loaded, lengths
