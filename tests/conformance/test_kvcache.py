"""`attention_with_kvcache` on dense and paged caches.

Every check covers the caches too, and unused slots hold NaN. To spare compiles, most tests keep to
bf16 at head dim 64, and the switches that are compiled in appear in few combinations.
"""

import pytest
import torch

import fa_core as fa

from .harness import KEY_RANGES, LAYOUTS, assert_identical, assert_matches, dense_inputs, with_sinks
from .harness.kvcache import (
    CACHES,
    cache_inputs,
    check_cache,
    run_cache,
    with_cache_key_range,
)

LENGTHS = [0, 1, 127, 128, 300, 1025]
RAGGED = [200, 1, 0, 5, 129, 1]

dense_or_paged = pytest.mark.parametrize("page_size", [None, 16], ids=["dense", "paged"])


@pytest.mark.memcheck
@dense_or_paged
@pytest.mark.parametrize("new", [0, 1])
def test_unused_slots_are_never_read(backend, page_size, new):
    inputs = cache_inputs(backend, [32, 64, 96, 48], new=new, capacity=128, page_size=page_size)
    zero_filled = inputs.map(torch.nan_to_num, CACHES)
    assert_identical(check_cache(backend, inputs), run_cache(backend, zero_filled))


@pytest.mark.memcheck
@pytest.mark.parametrize("page_size", [1, 16, 48, 256])
@pytest.mark.parametrize("seq_q", [1, 70])
def test_page_sizes(backend, page_size, seq_q):
    inputs = cache_inputs(backend, [0, 47, 256, 700], seq_q, page_size=page_size, dim=104)
    check_cache(backend, inputs, causal=True)


@pytest.mark.parametrize("page_size", [1, 16, 48, 256])
def test_shared_pages(backend, page_size):
    inputs = cache_inputs(backend, [900, 768, 801], page_size=page_size, dim=104)
    prefix = 768 // page_size
    inputs.page_table[1:, :prefix] = inputs.page_table[0, :prefix]
    check_cache(backend, inputs, causal=True)


@pytest.mark.memcheck
def test_unused_table_entries_may_hold_anything(backend):
    inputs = cache_inputs(backend, [15, 31, 0], capacity=400, page_size=16)
    inputs.page_table[:, 2:] = inputs.page_table.new_tensor([[-1], [2**31 - 1], [-(2**31)]])
    check_cache(backend, inputs)


@dense_or_paged
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(("seq_q", "new"), [(1, 0), (2, 2), (5, 5), (5, 0), (3, 40), (150, 150)])
def test_decode_speculation_and_prefill(backend, page_size, causal, seq_q, new):
    inputs = cache_inputs(backend, LENGTHS, seq_q, new=new, page_size=page_size)
    check_cache(backend, inputs, causal=causal)


@pytest.mark.memcheck
@dense_or_paged
@pytest.mark.parametrize("new", [None, 0], ids=["append", "read"])
def test_ragged_prefill_and_decode(backend, page_size, new):
    inputs = cache_inputs(backend, LENGTHS, RAGGED, new=new, page_size=page_size)
    check_cache(backend, inputs, causal=True)


@dense_or_paged
def test_steps_equal_one_causal_call(backend, page_size):
    whole = dense_inputs(backend, 2, 40)
    inputs = cache_inputs(backend, [0, 0], capacity=40, page_size=page_size)
    steps = []
    for q, k, v in zip(*(x.split([30, 1, 1, 4, 3, 1], dim=1) for x in whole[:3]), strict=True):
        steps.append(run_cache(backend, inputs._replace(q=q, k=k, v=v), causal=True))
        inputs.cache_seqlens.add_(q.shape[1])
    out, lse = (
        torch.cat([x[name] for x in steps], axis) for name, axis in (("out", 1), ("lse", 2))
    )
    assert_matches({"out": out, "lse": lse}, whole, causal=True)


@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(4, 4), (28, 4), (32, 8), (5, 1), (48, 1), (160, 1)]
)
@pytest.mark.parametrize("seq_q", [1, 3, [1, 20, 2]], ids=str)
def test_groups_of_heads(backend, heads, kv_heads, seq_q):
    inputs = cache_inputs(backend, [5, 130, 260], seq_q, heads=heads, kv_heads=kv_heads)
    check_cache(backend, inputs, causal=True)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("dim", "dim_v", "page_size"),
    [
        (8, 8, None),
        (37, 21, None),
        (100, 100, 48),
        (128, 128, None),
        (128, 128, 16),
        (192, 128, 16),
        (192, 192, 16),
        (64, 160, None),
        (256, 256, None),
        (256, 256, 16),
    ],
)
def test_head_dims(backend, dim, dim_v, page_size):
    for seq_q, kv_heads, num_splits in [(1, 2, None), (3, 1, 3), (70, 2, None)]:
        shape = {"kv_heads": kv_heads, "dim": dim, "dim_v": dim_v, "page_size": page_size}
        inputs = cache_inputs(backend, [0, 65, 520], seq_q, **shape)
        check_cache(backend, inputs, causal=True, num_splits=num_splits)


@dense_or_paged
@pytest.mark.parametrize("num_splits", [1, 3, 10_000])
@pytest.mark.parametrize("seq_q", [1, 4, RAGGED], ids=["decode", "speculative", "ragged"])
def test_num_splits(backend, page_size, num_splits, seq_q):
    inputs = cache_inputs(backend, LENGTHS, seq_q, page_size=page_size)
    check_cache(backend, inputs, causal=True, num_splits=num_splits)


@pytest.mark.parametrize("window", [(0, 0), (100, 0), (128, None), (700, 1), (None, 2)], ids=str)
@pytest.mark.parametrize("num_splits", [None, 3])
def test_windows(backend, window, num_splits):
    inputs = cache_inputs(backend, LENGTHS, 5, page_size=16)
    check_cache(backend, inputs, window=window, num_splits=num_splits)


def test_pages_behind_the_window_may_be_freed(backend):
    inputs = cache_inputs(backend, [700, 300], page_size=16)
    inputs.page_table[0, :37], inputs.page_table[1, :12] = -1, -1
    check_cache(backend, inputs, window=(100, 0))


@pytest.mark.parametrize("scale", [0.0, -0.3, 1.5])
def test_scales(backend, scale):
    check_cache(backend, cache_inputs(backend, LENGTHS, 2), causal=True, scale=scale, num_splits=3)


@pytest.mark.parametrize("shift", [-12.0, 12.0])
def test_scores_far_from_zero(backend, shift):
    inputs = cache_inputs(backend, [300, 1025], 2, new=0)
    inputs.q[..., 0], inputs.k_cache[..., 0] = 100.0, shift
    check_cache(backend, inputs, causal=True, num_splits=3)


@pytest.mark.parametrize("pattern", KEY_RANGES)
def test_key_ranges(backend, pattern):
    for seq_q, num_splits in [(1, None), (40, 3)]:
        inputs = with_cache_key_range(cache_inputs(backend, [0, 127, 600], seq_q), pattern)
        check_cache(backend, inputs, num_splits=num_splits)


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("num_splits", [1, 3, None])
def test_a_sink_counts_once_however_the_keys_are_split(backend, dim, num_splits):
    inputs = cache_inputs(backend, LENGTHS, 2, new=0, page_size=16, dim=dim)
    inputs = with_sinks(inputs, [6.0, -torch.inf, 0.0, 90.0])
    check_cache(backend, inputs, causal=True, num_splits=num_splits)


def test_softcap(backend):
    inputs = cache_inputs(backend, LENGTHS, 2, dim=128)
    check_cache(backend, inputs, causal=True, softcap=2.0, scale=0.5)


@pytest.mark.memcheck
@pytest.mark.parametrize("num_splits", [None, 3])
def test_every_option(backend, num_splits):
    inputs = cache_inputs(backend, LENGTHS, RAGGED, page_size=48, dim=128, dtype=torch.float16)
    inputs = with_sinks(with_cache_key_range(inputs, "prefix_lm"))
    check_cache(backend, inputs, window=(400, 3), scale=0.2, softcap=8.0, num_splits=num_splits)


@dense_or_paged
def test_a_long_sequence_beside_short_ones(backend, page_size):
    lengths = [512] * backend.size(63, cpu=5)
    lengths.insert(3, backend.size(131_072, cpu=4096))
    check_cache(backend, cache_inputs(backend, lengths, page_size=page_size, heads=8, kv_heads=1))


def test_many_sequences(backend):
    # Copies of a few sequences, so that the oracle need not visit them all.
    few = cache_inputs(backend, [0, 3, 15, 16, 30], capacity=32)
    copies = backend.size(16_000, cpu=20)
    many = few.map(lambda x: x.repeat(copies, *[1] * (x.dim() - 1)))
    expected = check_cache(backend, few, deterministic=True)
    results = run_cache(backend, many, deterministic=True)
    assert_identical(results, {name: torch.cat([x] * copies) for name, x in expected.items()})
    assert torch.equal(many.v_cache[-5:].nan_to_num(), few.v_cache.nan_to_num())


@pytest.mark.memcheck
@dense_or_paged
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, page_size, layout):
    inputs = cache_inputs(backend, [3, 150], 2, page_size=page_size)
    caches = () if layout.startswith("expanded") else CACHES
    check_cache(backend, inputs.map(LAYOUTS[layout], ("q", "k", "v", *caches)), causal=True)


def test_keys_and_values_interleaved_in_one_pool(backend):
    inputs = cache_inputs(backend, [3, 150], 2, page_size=16)
    k_cache, v_cache = torch.stack([inputs.k_cache, inputs.v_cache], dim=2).unbind(2)
    check_cache(backend, inputs._replace(k_cache=k_cache, v_cache=v_cache), causal=True)


def test_a_cache_that_is_only_read_may_be_expanded_and_serve_as_values(backend):
    inputs = cache_inputs(backend, [200, 90, 0], new=0)
    shared = inputs.k_cache[:1].expand_as(inputs.k_cache)
    check_cache(backend, inputs._replace(k_cache=shared, v_cache=shared))


def test_indices_as_int64_or_strided(backend):
    inputs = cache_inputs(backend, LENGTHS, RAGGED, page_size=16)
    inputs = inputs.map(torch.Tensor.long, ("cache_seqlens", "cu_seqlens_q"))
    inputs = inputs._replace(page_table=inputs.page_table.mT.contiguous().mT)
    check_cache(backend, inputs, causal=True)


@pytest.mark.parametrize("seq_q", [1, 4])
def test_plain_attention_with_few_queries_and_many_keys(backend, seq_q):
    inputs = dense_inputs(backend, 1, seq_q, backend.size(70_001, cpu=3001), heads=8, dim=128)
    out, lse = fa.attention(*inputs[:3], causal=True, return_lse=True, backend=backend.name)
    assert_matches({"out": out, "lse": lse}, inputs, causal=True)
