"""16-bit queries on FP8 keys and values, in a cache or not.

Every check covers the caches bit for bit, and unused slots hold NaN. To spare compiles, most tests
keep to bf16 at head dim 128, with dense queries on a dense cache and packed ones on pages.
"""

import pytest
import torch

import fa_core as fa

from .harness import (
    LAYOUTS,
    assert_identical,
    boundaries,
    dense_inputs,
    packed_inputs,
    with_sinks,
)
from .harness.fp8 import (
    SCALE_FORMS,
    assert_fp8_append_matches,
    assert_fp8_cache_matches,
    bits,
    check_fp8,
    check_fp8_cache,
    quantised,
    to_fp8,
)
from .harness.kvcache import CACHES, cache_inputs, int32, run_cache, with_cache_key_range
from .test_dispatch import loaded_kernel_count
from .test_kvcache import LENGTHS, RAGGED, dense_or_paged
from .test_kvcache_graphs import capture

# A small call reaches a backend's prefill kernel only if its keys may not be split.
DECODE, PREFILL = (2, {"num_splits": 3}), (150, {"num_splits": 1})
decode_or_prefill = pytest.mark.parametrize(
    ("seq_q", "route"), [DECODE, PREFILL], ids=["decode", "prefill"]
)


def step(backend, lengths, seq_q, page_size=None, form="by_sequence", *, q=False, **shape):
    """Inputs and their scales."""
    if page_size and not isinstance(seq_q, list):
        seq_q = [seq_q] * len(lengths)
    inputs = cache_inputs(backend, lengths, seq_q, page_size=page_size, **{"dim": 128, **shape})
    return quantised(inputs, form, q=q)


def test_explain_names_the_backend(backend):
    inputs, scales = step(backend, [5], 1)
    lengths = {"cache_seqlens": inputs.cache_seqlens}
    explanation = fa.explain(*inputs[:3], **lengths, **scales, backend=backend.name)
    assert explanation.backend == backend.name
    assert backend.name == "reference" or "fp8_kv" in explanation.plan


@pytest.mark.memcheck
@dense_or_paged
@pytest.mark.parametrize("new", [None, 0], ids=["append", "read"])
@pytest.mark.parametrize("seq_q", [1, 5])
def test_decode_and_speculation(backend, page_size, new, seq_q):
    inputs, scales = step(backend, LENGTHS, seq_q, page_size, new=new)
    check_fp8_cache(backend, inputs, causal=True, **scales)


@pytest.mark.parametrize("page_size", [None, 1, 16, 128])
def test_long_prefill(backend, page_size):
    seq_q, heads = backend.size((1100, 16), cpu=(140, 4))
    inputs, scales = step(backend, [0, backend.size(3001, cpu=400)], seq_q, page_size, heads=heads)
    check_fp8_cache(backend, inputs, causal=True, **scales)


@pytest.mark.memcheck
@pytest.mark.parametrize("page_size", [16, 24])
@pytest.mark.parametrize("route", [{}, {"num_splits": 1}, {"deterministic": True}], ids=str)
def test_prefill_and_decode_in_one_call(backend, page_size, route):
    inputs, scales = step(backend, LENGTHS, RAGGED, page_size)
    check_fp8_cache(backend, inputs, causal=True, **route, **scales)


@decode_or_prefill
@pytest.mark.parametrize("form", SCALE_FORMS)
def test_scales(backend, seq_q, route, form):
    inputs, scales = step(backend, [0, 70, 450], seq_q, form=form, heads=6, kv_heads=3)
    check_fp8_cache(backend, inputs, causal=True, **route, **scales)


@decode_or_prefill
@pytest.mark.parametrize("negated", ["scale", "k_scale", "v_scale"])
def test_a_negative_factor(backend, seq_q, route, negated):
    inputs, scales = step(backend, [0, 200], seq_q)
    options = {"scale": 0.1, **scales}
    check_fp8_cache(backend, inputs, **route, **options | {negated: -options[negated]})


@pytest.mark.memcheck
@dense_or_paged
@decode_or_prefill
def test_unused_slots_are_never_read(backend, page_size, seq_q, route):
    inputs, scales = step(backend, [32, 64, 97, 41], seq_q, page_size, new=0, capacity=256)
    assert inputs.k_cache.float().isnan().any() and inputs.v_cache.float().isnan().any()
    zero_filled = inputs.map(lambda x: to_fp8(x.float().nan_to_num()), CACHES)
    results = check_fp8_cache(backend, inputs, **route, **scales)
    assert_identical(results, run_cache(backend, zero_filled, **route, **scales))


def test_the_append_rounds_to_nearest_even_and_saturates(backend):
    stored = {1.0625: 1, 1.1875: 1.25, 1.0703125: 1.125, 2**-10: 0, 3 * 2**-10: 2**-8}
    stored |= {430: 416, 440: 448, 464: 448, 480: 448, 1e30: 448, torch.inf: 448}
    given, expected = (
        torch.tensor([*x, *(-value for value in x), torch.nan], device=backend.device)
        for x in (stored, stored.values())
    )
    inputs, _ = step(backend, [3], 1)
    inputs.k[0, 0, 1, : len(given)], inputs.v[0, 0, 1, : len(given)] = given / 4, given * 2
    run_cache(backend, inputs, k_scale=0.25, v_scale=2)
    for cache in (inputs.k_cache, inputs.v_cache):
        got = cache[0, 3, 1, : len(given)].float()
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@dense_or_paged
@pytest.mark.parametrize("form", ["default", "number", "by_head"])
def test_the_append_of_every_16_bit_value(backend, page_size, form):
    inputs, scales = step(backend, [5], 256, page_size, form)
    values = torch.arange(-(2**15), 2**15, device=backend.device).short().view(torch.bfloat16)
    values = values.masked_fill(values.isnan(), 0).view_as(inputs.k)
    inputs = inputs._replace(k=values, v=values.flip(-2))
    before = inputs.cloned()
    run_cache(backend, inputs, **scales)
    assert_fp8_append_matches(before, inputs, **scales)


@dense_or_paged
def test_fp8_rows_are_appended_as_they_are(backend, page_size):
    inputs, scales = step(backend, LENGTHS, 3, page_size)
    check_fp8_cache(backend, inputs.map(lambda x: to_fp8(50 * x), ("k", "v")), **scales)


@decode_or_prefill
def test_every_stored_value_is_read_exactly(backend, seq_q, route):
    inputs, _ = step(backend, [1], seq_q, new=0, heads=2)
    codes = torch.arange(256, device=backend.device, dtype=torch.uint8).view(2, 128)
    bits(inputs.v_cache)[0, 0] = codes.masked_fill(codes & 127 == 127, 0)  # which are NaN
    out = run_cache(backend, inputs, scale=0.0, **route)["out"]
    assert torch.equal(out, inputs.v_cache[:, :1].to(out.dtype).expand_as(out))


@pytest.mark.memcheck
def test_wrong_lengths_and_pages_change_no_other_slot(backend):
    inputs, scales = step(backend, [62, 64, 30, 0], 4, 16, capacity=64)
    inputs.cache_seqlens.copy_(int32(backend, [62, 2**31 - 1, 30, -5]))
    inputs.page_table[2, 2] = -1
    check_fp8_cache(backend, inputs, causal=True, **scales)


def test_an_append_without_queries(backend):
    inputs, scales = step(backend, [0, 9], 0, new=3)
    before = inputs.cloned()
    assert run_cache(backend, inputs, **scales)["out"].shape == inputs.q.shape
    assert assert_fp8_append_matches(before, inputs, **scales) == [3, 12]


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", ["offset_8", "rows_wider_by_8", "heads_before_tokens"])
def test_layouts(backend, layout):
    inputs, scales = step(backend, [3, 150], 2)
    inputs = inputs.map(LAYOUTS[layout], ("q", "k", "v", *CACHES))
    check_fp8_cache(backend, inputs, causal=True, **scales)


@pytest.mark.memcheck
@pytest.mark.parametrize(("dim", "page_size"), [(104, None), (256, 16)])
def test_head_dims(backend, dim, page_size):
    for seq_q, route in (DECODE, PREFILL):
        inputs, scales = quantised(
            cache_inputs(backend, [0, 65, 520], seq_q, dim=dim, page_size=page_size)
        )
        check_fp8_cache(backend, inputs, causal=True, **route, **scales)


@pytest.mark.memcheck
@pytest.mark.parametrize("num_splits", [1, 3])
def test_every_option_in_fp16(backend, num_splits):
    inputs = cache_inputs(backend, LENGTHS, RAGGED, page_size=48, dim=64, dtype=torch.float16)
    inputs, scales = quantised(with_sinks(with_cache_key_range(inputs, "prefix_lm")))
    options = {"window": (400, 3), "scale": 0.2, "softcap": 8.0, "num_splits": num_splits}
    check_fp8_cache(backend, inputs, **options, **scales)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 1500), (150, 333), (150, 70)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_attention(backend, seq_q, seq_k, deterministic):
    inputs, scales = quantised(dense_inputs(backend, 2, seq_q, seq_k, dim=128))
    check_fp8(backend, inputs, causal=True, deterministic=deterministic, **scales)


@pytest.mark.memcheck
@pytest.mark.parametrize("deterministic", [False, True])
def test_attention_varlen(backend, deterministic):
    cu_q, cu_k = ([3 + x for x in boundaries(lengths)] for lengths in (RAGGED, LENGTHS[::-1]))
    inputs = packed_inputs(backend, cu_q, cu_k, total_q=cu_q[-1] + 9, total_k=cu_k[-1] + 9, dim=128)
    for x in (inputs.k, inputs.v):
        x[: cu_k[0]] = x[cu_k[-1] :] = torch.nan
    inputs, scales = quantised(inputs)
    check_fp8(backend, inputs, causal=True, deterministic=deterministic, **scales)


def test_bias_and_alibi(backend):
    inputs, scales = quantised(packed_inputs(backend, [0, 2, 90], [0, 300, 400], dim=128))
    bias = dense_inputs(backend, 1, 4, heads=90, dim=400, seed=1).q[0]
    slopes = torch.tensor([0.5, 0.1, 0.02, 0.004], device=backend.device)
    check_fp8(backend, inputs._replace(bias=bias, alibi_slopes=slopes), causal=True, **scales)


def test_a_repeated_call_reads_its_own_scales(backend):
    for factor in (1.0, 0.6, 1.4):
        inputs, scales = step(backend, [0, 200], 1)
        check_fp8_cache(backend, inputs, **{name: x * factor for name, x in scales.items()})


@pytest.mark.needs("cuda")
def test_one_cuda_graph_serves_every_mix_and_new_scales(backend):
    inputs, scales = step(backend, [2000] * 3, [400] * 3, 16, heads=16)
    graph, results = capture(backend, inputs, causal=True, **scales)
    for lengths, bounds in [([0, 900, 5], [0, 1198, 1199, 1200]), ([1999, 7, 64], [0, 1, 2, 5])]:
        inputs.cache_seqlens.copy_(int32(backend, lengths))
        inputs.cu_seqlens_q.copy_(int32(backend, bounds))
        for scale in scales.values():
            scale.mul_(1.2)
        before = inputs.cloned()
        graph.replay()
        assert_fp8_cache_matches(results, before, inputs, causal=True, **scales)


@pytest.mark.needs("cuda")
def test_new_lengths_and_forms_of_scales_never_compile(backend):
    inputs, scales = step(backend, [5], 1)
    run_cache(backend, inputs, **scales)
    loaded = loaded_kernel_count()
    for form, seq_q in zip(SCALE_FORMS, [1, 9, 3000] * 3, strict=True):
        inputs, scales = step(backend, [0, 700], seq_q, form=form)
        assert run_cache(backend, inputs, **scales)["out"].isfinite().all()
        assert loaded_kernel_count() == loaded, form
