"""Head dims above 256. To spare compiles, the switches appear in few combinations."""

import pytest
import torch

from .harness import (
    KEY_RANGES,
    LAYOUTS,
    assert_identical,
    check,
    dense_inputs,
    packed_inputs,
    run,
    with_dlse,
    with_key_range,
    with_sinks,
)
from .harness.kvcache import cache_inputs, check_cache, run_cache

pytestmark = pytest.mark.needs("wide_kernels")
WIDE = {"dim": 512}
CU_Q, CU_K = [3, 3, 40, 41, 110], [0, 20, 20, 90, 160]
SWITCHED = {"dim": 320, "dim_v": 264, "dtype": torch.float16}


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("dim", "dim_v"), [(512, 512), (576, 512), (257, 257), (64, 449), (384, 40)]
)
def test_head_dims(backend, dim, dim_v):
    check(backend, dense_inputs(backend, 2, 37, 70, dim=dim, dim_v=dim_v), causal=True)


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (8, 1), (6, 2), (72, 1)])
def test_groups_of_heads(backend, heads, kv_heads):
    inputs = dense_inputs(backend, 1, 19, 50, heads=heads, kv_heads=kv_heads, **WIDE)
    check(backend, with_dlse(inputs), causal=True)


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window": (20, 3)}, {"causal": True, "scale": -0.1}],
    ids=str,
)
@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 1), (70, 33), (33, 200)])
def test_masks(backend, seq_q, seq_k, options):
    check(backend, dense_inputs(backend, 2, seq_q, seq_k, **WIDE), **options)


@pytest.mark.parametrize("scale", [None, 1.0], ids=["plain", "peaked"])
def test_more_tiles_than_multiprocessors(backend, scale):
    """Gemma 4's global layers have a scale of 1."""
    seq = backend.size(2100, cpu=140)
    inputs = dense_inputs(backend, 1, seq, heads=8, kv_heads=2, **WIDE)
    check(backend, inputs, causal=True, scale=scale)


@pytest.mark.memcheck
@pytest.mark.parametrize("pattern", KEY_RANGES)
def test_packed_with_every_switch(backend, pattern):
    inputs = packed_inputs(backend, CU_Q, CU_K, total_q=115, total_k=170, **SWITCHED)
    inputs = with_dlse(with_sinks(with_key_range(inputs, pattern)))
    check(backend, inputs, window=(60, 9), softcap=4.0)


@pytest.mark.parametrize("pattern", KEY_RANGES)
def test_packed_sequences_of_several_tiles(backend, pattern):
    bounds = [3, 3, 140, 141, 300], [0, 20, 290, 290, 700]
    inputs = packed_inputs(backend, *bounds, total_q=305, total_k=710, **SWITCHED)
    inputs = with_sinks(with_key_range(inputs, pattern))
    check(backend, inputs, window=(200, 9), softcap=4.0)


def test_a_batch_of_several_tiles(backend):
    check(backend, dense_inputs(backend, 3, 150, 270, **WIDE), window=(100, 20))


def test_nan_stays_in_its_sequence(backend):
    inputs = packed_inputs(backend, CU_Q, CU_K, total_q=115, total_k=170, **WIDE)
    clean = check(backend, inputs, deterministic=True)
    for tensor, rows in zip(inputs[:4], (CU_Q, CU_K, CU_K, CU_Q), strict=True):
        tensor[: rows[3]] = tensor[rows[4] :] = torch.nan
    spoiled = run(backend, inputs, deterministic=True)
    kept = {"out": CU_Q, "dq": CU_Q, "dk": CU_K, "dv": CU_K}
    assert_identical(*({x: got[x][kept[x][3] :] for x in kept} for got in (spoiled, clean)))


@pytest.mark.parametrize("shape", [(2, 1, 1, 90), (2, 4, 45, 90)], ids=["keys", "scores"])
def test_boolean_bias(backend, shape):
    bias = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.6
    inputs = dense_inputs(backend, 2, 45, 90, **WIDE)
    check(backend, inputs._replace(bias=bias.to(backend.device)), causal=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    inputs = dense_inputs(backend, 2, 20, **WIDE)
    laid_out = {name: LAYOUTS[layout](getattr(inputs, name)) for name in inputs._fields[:4]}
    check(backend, inputs._replace(**laid_out))


def test_gradients_repeat(backend):
    inputs = dense_inputs(backend, 2, backend.size(700, cpu=40), **WIDE)
    assert_identical(*(run(backend, inputs, causal=True, deterministic=True) for _ in range(2)))


@pytest.mark.memcheck
@pytest.mark.parametrize("page_size", [None, 1, 48])
@pytest.mark.parametrize("seq_q", [1, 20])
def test_cache(backend, page_size, seq_q):
    lengths = [0, 47, backend.size(600, cpu=60)]
    inputs = cache_inputs(backend, lengths, seq_q, page_size=page_size, **WIDE)
    check_cache(backend, inputs, causal=True)


def test_a_deterministic_request_ignores_the_batch(backend):
    lengths = backend.size([1700, 90, 1100], cpu=[70, 9])
    inputs = cache_inputs(backend, lengths, new=0, page_size=48, **WIDE)
    alone = inputs.map(lambda x: x[:1], ("q", "cache_seqlens", "page_table"))
    together = run_cache(backend, inputs, deterministic=True)
    expected = {name: x[:1] for name, x in together.items()}
    assert_identical(check_cache(backend, alone, deterministic=True), expected)
