"""`out=` gets the bits that the call would have returned, and nothing around it changes."""

import pytest
import torch

from .harness import LAYOUTS, assert_identical, assert_matches, attend, dense_inputs, packed_inputs
from .harness.kvcache import assert_same_tensors, attend_cache, cache_inputs, check_cache

OPTIONS = {"causal": True, "deterministic": True}


def run(name, inputs, **options):
    if hasattr(inputs, "k_cache"):
        return attend_cache(name, inputs, **OPTIONS, **options)
    return dict(zip(("out", "lse"), attend(name, inputs, **OPTIONS, **options), strict=True))


def checked_results(backend, inputs):
    """Of the call without `out`, on a copy of the inputs, which is returned too."""
    copy = inputs.map(torch.clone)
    if hasattr(inputs, "k_cache"):
        return check_cache(backend, copy, **OPTIONS), copy
    results = run(backend.name, copy)
    assert_matches(results, copy, **OPTIONS)
    return results, copy


def dense(backend, **shape):
    return dense_inputs(backend, 2, 150, **{"dim": 128, **shape})


def few_queries(backend, **shape):
    return dense_inputs(backend, 2, 2, 1500, dim=128, **shape)


def packed(backend, **shape):
    """Some rows are in no sequence, and one sequence has no keys."""
    return packed_inputs(
        backend, [2, 140, 145, 200], [0, 90, 90, 300], total_q=210, dim=128, **shape
    )


def decode(backend, **shape):
    return cache_inputs(backend, [0, 90, 1500], 2, dim=128, **shape)


def mixed_step(backend, **shape):
    return cache_inputs(backend, [70, 0, 1500], [150, 0, 1], page_size=16, dim=128, **shape)


every_case = pytest.mark.parametrize("make_case", [dense, few_queries, packed, decode, mixed_step])


def unwritten(inputs, layout="contiguous"):
    return LAYOUTS[layout](torch.full_like(inputs.q, torch.nan))


def written_count(out):
    """How many elements of its whole buffer are not NaN."""
    return int((~out.new_empty(0).set_(out.untyped_storage()).isnan()).sum())


@pytest.mark.memcheck
@every_case
def test_layouts(backend, make_case):
    inputs = make_case(backend)
    expected, after = checked_results(backend, inputs)
    for layout in (name for name in LAYOUTS if not name.startswith("expanded")):
        for _ in range(2):  # the second is a repeat, on the fast path
            given, out = inputs.map(torch.clone), unwritten(inputs, layout)
            results = run(backend.name, given, out=out)
            assert results["out"] is out
            assert_identical(results, expected, layout)
            assert written_count(out) == out.numel(), layout
            assert_same_tensors(given, after)


@pytest.mark.memcheck
def test_a_head_dim_that_is_padded(backend):
    inputs = dense(backend, dim=100)
    out = torch.full((*inputs.q.shape[:-1], 104), torch.nan).to(inputs.q)[..., :100]
    assert_identical(run(backend.name, inputs, out=out), checked_results(backend, inputs)[0])
    assert written_count(out) == out.numel()


@every_case
def test_out_may_be_q(backend, make_case):
    inputs = make_case(backend)
    expected, _ = checked_results(backend, inputs)
    run(backend.name, inputs.map(torch.clone), out=unwritten(inputs))  # the next is a repeat
    assert_identical(run(backend.name, inputs, out=inputs.q), expected)


@pytest.mark.parametrize("name", ["k", "v"])
def test_out_may_be_the_keys_or_the_values(backend, name):
    inputs = dense_inputs(backend, 2, backend.size(3000, cpu=150), kv_heads=4, dim=128)
    expected = run(backend.name, inputs)
    assert_identical(run(backend.name, inputs, out=getattr(inputs, name)), expected)


@pytest.mark.parametrize("shift", [-200, 200])
def test_out_may_overlap_other_rows_of_q(backend, shift):
    length = backend.size(8000, cpu=210)
    inputs = dense_inputs(backend, 1, length, dim=128)
    expected = run(backend.name, inputs)
    buffer = inputs.q.new_zeros(1, length + 400, *inputs.q.shape[2:])
    q, out = (buffer[:, start : start + length] for start in (200, 200 + shift))
    assert_identical(run(backend.name, inputs._replace(q=q.copy_(inputs.q)), out=out), expected)


def test_without_keys_out_becomes_zero(backend):
    inputs = dense_inputs(backend, 2, 5, 0, dim=128)
    out = unwritten(inputs)
    assert run(backend.name, inputs, out=out)["out"] is out
    assert torch.equal(out, torch.zeros_like(out))


@pytest.mark.parametrize(
    ("compiler", "make_case"),
    [
        ("inductor", dense),
        ("aot_eager", packed),
        ("aot_eager", mixed_step),
    ],
)
def test_compiled(backend, compiler, make_case):
    torch.compiler.reset()
    inputs, name = make_case(backend), backend.name
    expected, after = checked_results(backend, inputs)
    function = torch.compile(lambda x, out: run(name, x, out=out), backend=compiler, fullgraph=True)
    out = unwritten(inputs, "every_other_head")
    results = function(inputs, out)
    assert results["out"] is out
    assert_identical(results, expected)
    assert written_count(out) == out.numel()
    assert_same_tensors(inputs, after)


@pytest.mark.needs("cuda")
@every_case
def test_a_cuda_graph_writes_to_out(backend, make_case):
    inputs = make_case(backend)
    expected, _ = checked_results(backend, inputs)
    graph, out = torch.cuda.CUDAGraph(), unwritten(inputs)
    with torch.cuda.graph(graph):
        results = run(backend.name, inputs, out=out)
    out.fill_(torch.nan)
    graph.replay()
    assert_identical({"out": out, "lse": results["lse"]}, expected)


@pytest.mark.needs("cuda")
def test_an_aligned_out_is_written_without_a_copy(backend):
    inputs = dense_inputs(backend, 2, 4096, heads=16, dim=128)
    out = unwritten(inputs, "heads_before_tokens")
    run(backend.name, inputs, out=out)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    if backend.config == "twin":  # each call allocates what stands for tensor memory
        from ..sm100.twin import BLOCK_BYTES

        held += BLOCK_BYTES * torch.cuda.get_device_properties().multi_processor_count
    run(backend.name, inputs, out=out)
    assert torch.cuda.max_memory_allocated() - held < out.nbytes // 2
