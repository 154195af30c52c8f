"""`key_indices`: each row sees only the keys that it lists."""

import pytest
import torch

from .harness import (
    as_latent,
    assert_identical,
    check,
    dense_inputs,
    packed_inputs,
    run,
    with_dlse,
    with_key_indices,
    with_key_range,
    with_sinks,
)
from .harness.inputs import chosen_keys
from .harness.kvcache import as_latent_cache, cache_inputs, check_cache

pytestmark = pytest.mark.needs("wide_kernels")
MLA = {"kv_heads": 1, "dim": 576, "dim_v": 512}


@pytest.mark.memcheck
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(("heads", "count"), [(16, 1), (72, 70), (128, 130)])
def test_latent(backend, heads, count, causal):
    inputs = as_latent(dense_inputs(backend, 2, 5, backend.size(90, cpu=9), heads=heads, **MLA))
    check(backend, with_key_indices(inputs, count), dim_v=512, causal=causal)


def test_more_tokens_than_multiprocessors(backend):
    seq, count = backend.size((600, 256), cpu=(40, 20))
    inputs = as_latent(dense_inputs(backend, 1, seq, heads=backend.size(64, cpu=4), **MLA))
    check(backend, with_key_indices(inputs, count), dim_v=512, causal=True, scale=0.3)


@pytest.mark.parametrize("lists", [1, 2], ids=["shared", "by_head"])
@pytest.mark.parametrize(("dim", "dim_v"), [(128, 128), (37, 200), (512, 512)])
def test_separate_values(backend, dim, dim_v, lists):
    inputs = dense_inputs(backend, 2, 17, 60, heads=6, dim=dim, dim_v=dim_v)
    check(backend, with_dlse(with_key_indices(inputs, 45, lists)))


@pytest.mark.memcheck
def test_packed_with_every_switch(backend):
    bounds = [2, 2, 20, 21, 50], [0, 20, 20, 90, 150]
    inputs = packed_inputs(backend, *bounds, total_q=53, total_k=160, dtype=torch.float16)
    inputs = with_sinks(with_key_range(with_key_indices(inputs, 40, 2), "scattered"))
    check(backend, with_dlse(inputs), window=(50, 9), softcap=4.0)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_entries_of_any_value_are_no_keys(backend, dtype):
    inputs = with_key_indices(dense_inputs(backend, 2, 9, 30, dim=128), 8)
    indices, limits = inputs.key_indices.to(dtype), torch.iinfo(dtype)
    indices[..., :4] = indices.new_tensor([limits.min, limits.max, limits.max // 2 + 2, 30])
    indices[1, 4] = -1
    check(backend, inputs._replace(key_indices=indices))


def test_a_key_that_is_listed_twice_counts_twice(backend):
    inputs = dense_inputs(backend, 1, 1, 2, dim=128)
    inputs.k.zero_()
    listed = torch.tensor([0, 1, 0], device=backend.device).view(1, 1, 1, 3)
    results = check(backend, inputs._replace(key_indices=listed))
    torch.testing.assert_close(results["lse"].exp(), torch.full_like(results["lse"], 3))


def test_keys_that_no_row_sees_may_hold_nan(backend):
    inputs = dense_inputs(backend, 1, 6, 40, dim=128)
    listed = torch.tensor([-1, 3, 39, 20, 40], device=backend.device).expand(1, 6, 1, 5)
    inputs, options = inputs._replace(key_indices=listed), {"window": (25, 0)}
    clean = check(backend, inputs, **options)
    for tensor in (inputs.k, inputs.v):
        tensor[:, :20] = tensor[:, 21:39] = torch.nan
    spoiled = run(backend, inputs, **options)
    assert_identical(*({x: got[x] for x in ("out", "lse", "dq")} for got in (spoiled, clean)))
    assert spoiled["dk"].isfinite().all() and spoiled["dv"].isfinite().all()


@pytest.mark.parametrize("dim", [128, 512])
def test_empty_lists(backend, dim):
    check(backend, with_key_indices(dense_inputs(backend, 2, 3, 10, dim=dim), 0))


@pytest.mark.parametrize("lists", [1, 2], ids=["shared", "by_head"])
def test_wide_heads_packed_with_every_switch(backend, lists):
    bounds, sizes = ([2, 2, 5, 6, 9], [0, 20, 20, 90, 250]), {"total_q": 11, "total_k": 260}
    inputs = packed_inputs(backend, *bounds, heads=260, dim=320, dim_v=264, **sizes)
    inputs = with_sinks(with_key_range(with_key_indices(inputs, 150, lists), "scattered"))
    check(backend, with_dlse(inputs), window=(150, 9), softcap=4.0)


@pytest.mark.memcheck
@pytest.mark.parametrize("page_size", [1, 64])
@pytest.mark.parametrize("seq_q", [2, [1, 0, 6]], ids=str)
def test_paged_cache(backend, page_size, seq_q):
    longest, heads = backend.size((700, 72), cpu=(100, 4))
    inputs = cache_inputs(backend, [0, 63, longest], seq_q, page_size=page_size, heads=heads, **MLA)
    indices = chosen_keys(inputs.q.shape[:-2], 1, 300, longest + 20, backend.device)
    inputs = as_latent_cache(inputs)._replace(key_indices=indices)
    check_cache(backend, inputs, dim_v=512, causal=True)


def test_dense_cache(backend):
    inputs = cache_inputs(backend, [10, 300], dim=128)
    indices = chosen_keys((2, 1), 2, 130, 300, backend.device)
    check_cache(backend, inputs._replace(key_indices=indices))
