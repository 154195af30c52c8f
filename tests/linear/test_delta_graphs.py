"""The delta rule under `opcheck`, `torch.compile`, checkpointing, CUDA graphs and streams."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from ..conformance.harness import LAYOUTS
from ..conformance.test_compile import CustomOpCalls
from ..conformance.test_streams import synchronising_is_an_error
from .delta_harness import (
    assert_identical,
    assert_matches,
    call,
    differentiate,
    make_inputs,
    run,
)

BOUNDARIES = [[0, 64, 256], [0, 1, 256], [0, 0, 130], [0, 200, 255]]


def dense_case(device, batch=3, length=70):
    inputs = make_inputs(device, batch, length, heads=(2, 4), states=False)
    return inputs._replace(q=LAYOUTS["heads_before_tokens"](inputs.q), beta=inputs.beta.bfloat16())


def packed_case(device, batch=3, length=30):
    cu_seqlens = [length * index for index in range(batch + 1)]
    options = {"cu_seqlens": cu_seqlens, "heads": (2, 4), "normalize_qk": True}
    return make_inputs(device, length=cu_seqlens[-1] + 5, **options)._replace(scale=0.2)


every_case = pytest.mark.parametrize("make_case", [dense_case, packed_case])


def repacked(device, seed):
    options = {"cu_seqlens": BOUNDARIES[seed], "heads": (2, 8), "normalize_qk": True}
    return make_inputs(device, length=256, seed=seed, **options)


@every_case
def test_opcheck(device, make_case):
    with CustomOpCalls() as recorder:
        run(make_case(device), fill_with_nan=False)
    forward, backward = recorder.calls
    # The backward op has no derivative of its own.
    backward = tree_map_only(torch.Tensor, torch.Tensor.detach, backward)
    assert set(torch.library.opcheck(*backward).values()) == {"SUCCESS"}
    assert set(torch.library.opcheck(*forward).values()) == {"SUCCESS"}


def compile_counting_graphs(function, compiler, dynamic):
    torch.compiler.reset()
    graphs = []

    def counting_compiler(graph, example_inputs):
        compiled = torch._dynamo.lookup_backend(compiler)(graph, example_inputs)
        graphs.append(graph)  # only now: Dynamo abandons its first try if it must fix a float
        return compiled

    options = {"backend": counting_compiler, "fullgraph": True, "dynamic": dynamic}
    return torch.compile(function, **options), graphs


def test_one_inductor_graph_equals_eager(device):
    inputs = dense_case(device)
    forward, graphs = compile_counting_graphs(call, "inductor", dynamic=False)
    assert_identical(differentiate(forward, inputs), run(inputs))
    assert len(graphs) == 1


@every_case
def test_one_dynamic_graph_serves_every_length_and_batch(device, make_case):
    forward, graphs = compile_counting_graphs(call, "aot_eager", dynamic=True)
    for batch, length in [(6, 70), (3, 200), (9, 13)]:
        inputs = make_case(device, batch, length)
        assert_identical(differentiate(forward, inputs), run(inputs))
    assert len(graphs) == 1


def call_on_split_views(inputs):
    v, beta = inputs.v, inputs.beta
    fused = torch.cat([v.flatten(2), beta], 2)
    flat_v, beta = fused.split([v.shape[2] * v.shape[3], beta.shape[2]], 2)
    return call(inputs._replace(v=flat_v.view(v.shape), beta=beta))


def test_reduce_overhead_with_v_and_beta_as_split_views(device):
    torch.compiler.reset()
    counters.clear()
    forward = torch.compile(call_on_split_views, fullgraph=True, mode="reduce-overhead")
    for seed in range(len(BOUNDARIES)):  # warms up, records, and replays twice
        inputs = repacked(device, seed).map(torch.Tensor.bfloat16, ["beta"])
        torch.compiler.cudagraph_mark_step_begin()
        results = differentiate(forward, inputs, fill_with_nan=False)
        results = {name: x.clone() for name, x in results.items()}
        assert_identical(results, run(inputs, fill_with_nan=False), f"call {seed}")
    assert_matches(results, inputs)
    assert counters["stats"]["unique_graphs"] == 1
    assert device == "cpu" or counters["inductor"]["cudagraph_skips"] == 0


def test_checkpointing_and_offloading_keep_the_gradients(device):
    inputs = packed_case(device)
    expected = run(inputs)
    recomputed = differentiate(lambda x: checkpoint(call, x, use_reentrant=False), inputs)
    assert_identical(recomputed, expected)
    with torch.autograd.graph.save_on_cpu():
        assert_identical(run(inputs), expected)


def overwrite(inputs, new_inputs):
    for tensor, new in zip(inputs, new_inputs, strict=True):
        if torch.is_tensor(tensor):
            tensor.copy_(new)


@pytest.mark.cuda_only
def test_cuda_graph_replayed_on_new_values_and_boundaries(device):
    inputs = repacked(device, 0)
    run(inputs)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(inputs, fill_with_nan=False)
    for seed in (1, 2, 3, 0):
        overwrite(inputs, repacked(device, seed))
        graph.replay()
        assert_identical(results, run(inputs), f"replay with {BOUNDARIES[seed]}")


@pytest.mark.cuda_only
@every_case
def test_side_stream(device, make_case):
    inputs = make_case(device)
    expected = run(inputs)
    late_inputs = inputs.map(torch.zeros_like)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run(inputs)  # stocks this stream's pool, as cudaMalloc may synchronise
        # A kernel launched on any other stream would run before its inputs arrive.
        torch.cuda._sleep(200_000_000)
        overwrite(late_inputs, inputs)
        results = run(late_inputs, fill_with_nan=False)
    torch.cuda.synchronize()
    assert_identical(results, expected)


@pytest.mark.cuda_only
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@every_case
def test_no_host_sync(device, make_case, monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    inputs = make_case(device).map(torch.Tensor.long, ["cu_seqlens"])
    with synchronising_is_an_error():
        results = run(inputs, fill_with_nan=False)
    assert_identical(results, run(inputs))
