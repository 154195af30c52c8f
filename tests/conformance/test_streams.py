"""Streams, CUDA graphs and devices. The host never waits for the GPU."""

import contextlib

import pytest
import torch

from .harness import (
    LAYOUTS,
    assert_identical,
    assert_matches,
    check,
    dense_inputs,
    packed_inputs,
    run,
    with_dlse,
    with_key_range,
    with_sinks,
)

pytestmark = [
    pytest.mark.needs("cuda"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
]

CAUSAL = {"causal": True, "deterministic": True}


def dense_case(backend, seed=0):
    return dense_inputs(backend, 2, 500, dim=128, seed=seed), CAUSAL


def packed_case(backend, seed=0):
    cu_seqlens = [[0, 64, 256, 700], [0, 1, 600, 650], [0, 0, 0, 700]][seed]
    return packed_inputs(backend, cu_seqlens, total_q=700, dim=128, seed=seed), CAUSAL


def every_option_case(backend, seed=0):
    inputs = packed_case(backend, seed)[0].map(lambda x: x.half() if x.is_floating_point() else x)
    inputs = with_dlse(with_sinks(with_key_range(inputs, "packing", seed)))
    return inputs, {"window": (200, 0), "softcap": 8.0, "deterministic": True}


every_case = pytest.mark.parametrize("make_case", [dense_case, packed_case, every_option_case])


def overwrite(inputs, new_inputs):
    for tensor, new in zip(inputs, new_inputs, strict=True):
        if tensor is not None:
            tensor.copy_(new)


@every_case
def test_side_stream(backend, make_case):
    inputs, options = make_case(backend)
    expected = run(backend, inputs, **options)
    late_inputs = inputs.map(torch.zeros_like)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run(backend, inputs, **options)  # stocks this stream's pool, as cudaMalloc may synchronise
        # A kernel launched on any other stream would run before its inputs arrive.
        torch.cuda._sleep(200_000_000)
        overwrite(late_inputs, inputs)
        results = run(backend, late_inputs, fill_with_nan=False, **options)
    torch.cuda.synchronize()
    assert_identical(results, expected)


def test_two_streams_at_once(backend):
    # They must not share a workspace or a scheduler's counter.
    cases = [dense_inputs(backend, 4, 1500, dim=128, seed=seed) for seed in range(2)]
    expected = [run(backend, inputs, **CAUSAL) for inputs in cases]
    torch.cuda.synchronize()
    gate = torch.cuda.Stream()
    with torch.cuda.stream(gate):
        torch.cuda._sleep(200_000_000)
    results = []
    for inputs in cases:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.current_stream().wait_stream(gate)
            results.append(run(backend, inputs, fill_with_nan=False, **CAUSAL))
    torch.cuda.synchronize()
    for got, wanted in zip(results, expected, strict=True):
        assert_identical(got, wanted)


def capture(backend, inputs, options):
    run(backend, inputs, **options)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(backend, inputs, fill_with_nan=False, **options)
    return graph, results


@every_case
def test_cuda_graph_replayed_on_new_values_and_boundaries(backend, make_case):
    inputs, options = make_case(backend)
    graph, results = capture(backend, inputs, options)
    for seed in (1, 2, 0):
        overwrite(inputs, make_case(backend, seed)[0])
        graph.replay()
        assert_identical(results, run(backend, inputs, **options), f"replay with seed {seed}")


def test_cuda_graph_without_determinism(backend):
    inputs, _ = packed_case(backend)
    graph, results = capture(backend, inputs, {"causal": True})
    for seed in (1, 2):
        overwrite(inputs, packed_case(backend, seed)[0])
        graph.replay()
        assert_matches(results, inputs, causal=True)


@contextlib.contextmanager
def synchronising_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@every_case
def test_no_host_sync(backend, make_case, monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    inputs, options = make_case(backend)
    with synchronising_is_an_error():
        results = run(backend, inputs, fill_with_nan=False, **options)
    assert_matches(results, inputs, **options)


def test_no_host_sync_for_hints_or_copies(backend, monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    inputs = packed_inputs(backend, [0, 300, 350], dim=100)
    cu_seqlens = inputs.cu_seqlens_q.long()
    inputs = inputs._replace(
        q=LAYOUTS["offset_1"](inputs.q), cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens
    )
    longest = cu_seqlens.diff().max()
    hints = {"max_seqlen_q": longest, "max_seqlen_k": longest}
    with synchronising_is_an_error():
        results = run(backend, inputs, fill_with_nan=False, causal=True, **hints)
    assert_matches(results, inputs, causal=True)


@pytest.mark.needs("two_gpus")
@every_case
def test_tensors_on_a_device_that_is_not_the_current_one(backend, make_case):
    inputs, options = make_case(backend)
    expected = run(backend, inputs, **options)
    current = torch.cuda.current_device()
    other = torch.device("cuda", (current + 1) % torch.cuda.device_count())
    results = check(backend, inputs.map(lambda x: x.to(other)), **options)
    assert torch.cuda.current_device() == current
    assert {x.device for x in results.values()} == {other}
    assert_identical({name: x.to(inputs.q.device) for name, x in results.items()}, expected)
