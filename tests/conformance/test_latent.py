"""Latent attention: with `dim_v`, the values are the keys' first columns."""

import pytest
import torch

from .harness import as_latent, check, dense_inputs, packed_inputs, with_dlse, with_sinks
from .harness.kvcache import as_latent_cache, cache_inputs, check_cache

MLA = {"kv_heads": 1, "dim": 576, "dim_v": 512}
OPTIONS = {"dim_v": 512, "causal": True, "scale": 192**-0.5}

wide = pytest.mark.needs("wide_kernels")


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("dim", "dim_v"),
    [*(pytest.param(*x, marks=wide) for x in ((576, 512), (512, 512), (320, 250))), (192, 128)],
)
def test_one_gradient(backend, dim, dim_v):
    inputs = as_latent(dense_inputs(backend, 2, 21, 75, dim=dim, dim_v=dim_v))
    results = check(backend, with_dlse(inputs), dim_v=dim_v, causal=True)
    assert "dv" not in results


@wide
def test_packed(backend):
    inputs = packed_inputs(backend, [0, 30, 30, 47], [0, 70, 80, 97], total_k=99, heads=5, **MLA)
    check(backend, with_sinks(as_latent(inputs)), **OPTIONS)


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [1, 16, 40, 128])
@pytest.mark.parametrize("seq_q", [1, 2])
@wide
def test_decoding(backend, heads, seq_q):
    lengths = backend.size([0, 63, 700], cpu=[0, 9])
    inputs = cache_inputs(backend, lengths, seq_q, page_size=64, heads=heads, **MLA)
    check_cache(backend, as_latent_cache(inputs), **OPTIONS)


@pytest.mark.parametrize("page_size", [1, 48])
@pytest.mark.parametrize("num_splits", [None, 1, 3])
@wide
def test_ragged_requests(backend, page_size, num_splits):
    longest, heads = backend.size((9000, 16), cpu=(100, 2))
    lengths = [5, longest, 0, 130]
    inputs = cache_inputs(backend, lengths, [9, 1, 0, 3], page_size=page_size, heads=heads, **MLA)
    check_cache(backend, as_latent_cache(inputs), num_splits=num_splits, **OPTIONS)


@wide
def test_peaked_scores_in_many_requests(backend):
    requests, heads = backend.size((200, 128), cpu=(3, 4))
    lengths = [40 + 7 * entry % 300 for entry in range(requests)]
    inputs = cache_inputs(backend, lengths, page_size=64, heads=heads, **MLA)
    check_cache(backend, as_latent_cache(inputs), dim_v=512, scale=0.5)


@wide
def test_missing_pages_read_as_zeros(backend):
    inputs = cache_inputs(backend, [140, 140], page_size=64, **MLA)
    inputs.page_table[:, 1] = inputs.page_table.new_tensor([-1, 2**31 - 1])
    check_cache(backend, as_latent_cache(inputs), **OPTIONS)


@pytest.mark.parametrize(("dim", "dim_v"), [(192, 128), (100, 37)])
def test_narrow_cache(backend, dim, dim_v):
    inputs = cache_inputs(backend, [3, 150], 2, page_size=16, dim=dim, dim_v=dim_v)
    check_cache(backend, as_latent_cache(inputs), dim_v=dim_v, causal=True)


@wide
def test_appending_without_queries(backend):
    inputs = as_latent_cache(cache_inputs(backend, [5, 64], 0, new=3, page_size=64, **MLA))
    assert check_cache(backend, inputs, dim_v=512)["out"].shape == torch.Size([2, 0, 4, 512])
