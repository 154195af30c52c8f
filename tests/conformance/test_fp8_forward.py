"""FP8 queries, keys and values.

A result may be twice as far from float64 as plain PyTorch is when it rounds the probabilities to
e4m3. A small call reaches the FP8 tensor cores only if it is deterministic, so tests go both ways.
"""

import pytest
import torch

import fa_core as fa

from .harness import (
    assert_identical,
    boundaries,
    dense_inputs,
    packed_inputs,
    with_key_range,
    with_sinks,
)
from .harness.fp8 import (
    SCALE_FORMS,
    assert_matches_fp8_products,
    check_fp8,
    check_fp8_cache,
    quantised,
    run_fp8,
    to_fp8,
)
from .harness.oracle import naive_attention
from .test_fp8_cache import step
from .test_kvcache import LENGTHS, RAGGED

both_routes = pytest.mark.parametrize("deterministic", [False, True], ids=["split", "whole"])


def dense_case(backend, *sizes, form="by_sequence", **shape):
    return quantised(dense_inputs(backend, *sizes, **{"dim": 128, **shape}), form, q=True)


def test_explain_names_the_backend(backend):
    inputs, scales = dense_case(backend, 1, 8)
    explanation = fa.explain(*inputs[:3], **scales, backend=backend.name)
    assert explanation.backend == backend.name
    assert backend.name == "reference" or "fp8_q" in explanation.plan


@pytest.mark.memcheck
@both_routes
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": (100, 7)}], ids=str)
@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 700), (128, 128), (129, 385), (200, 70)])
def test_dense(backend, deterministic, mask, seq_q, seq_k):
    inputs, scales = dense_case(backend, 2, seq_q, seq_k)
    check_fp8(backend, inputs, deterministic=deterministic, **mask, **scales)


def test_a_call_that_fills_the_gpu(backend):
    length, heads = backend.size((2100, 16), cpu=(260, 4))
    inputs, scales = dense_case(backend, 2, length, heads=heads, kv_heads=4)
    check_fp8(backend, inputs, causal=True, **scales)


@both_routes
@pytest.mark.parametrize("form", SCALE_FORMS)
def test_scales(backend, deterministic, form):
    inputs, scales = dense_case(backend, 3, 70, 200, form=form, heads=6, kv_heads=3)
    check_fp8(backend, inputs, deterministic=deterministic, **scales)


@both_routes
@pytest.mark.parametrize("negated", ["scale", "q_scale", "k_scale", "v_scale"])
def test_a_negative_factor(backend, deterministic, negated):
    inputs, scales = dense_case(backend, 2, 70, 200)
    options = {"scale": 0.1, "deterministic": deterministic, **scales}
    check_fp8(backend, inputs, causal=True, **options | {negated: -options[negated]})


@pytest.mark.memcheck
@both_routes
def test_packed(backend, deterministic):
    cu_q, cu_k = ([3 + x for x in boundaries(lengths)] for lengths in (RAGGED, LENGTHS[::-1]))
    inputs = packed_inputs(backend, cu_q, cu_k, total_q=cu_q[-1] + 9, total_k=cu_k[-1] + 9, dim=128)
    for x in (inputs.k, inputs.v):
        x[: cu_k[0]] = x[cu_k[-1] :] = torch.nan
    inputs, scales = quantised(inputs, q=True)
    check_fp8(backend, inputs, causal=True, deterministic=deterministic, **scales)


@pytest.mark.memcheck
@both_routes
@pytest.mark.parametrize("page_size", [None, 1, 16, 128])
def test_on_a_cache(backend, deterministic, page_size):
    inputs, scales = step(backend, LENGTHS, RAGGED if page_size else 70, page_size, q=True)
    check_fp8_cache(backend, inputs, causal=True, deterministic=deterministic, **scales)


def test_fp8_rows_are_appended_as_they_are(backend):
    inputs, scales = step(backend, LENGTHS, RAGGED, 16, q=True)
    inputs = inputs.map(lambda x: to_fp8(50 * x), ("k", "v"))
    check_fp8_cache(backend, inputs, causal=True, deterministic=True, **scales)


@pytest.mark.memcheck
@pytest.mark.parametrize("dim", [104, 256])
def test_head_dims(backend, dim):
    inputs, scales = dense_case(backend, 2, 150, 300, dim=dim)
    for deterministic in (False, True):
        check_fp8(backend, inputs, causal=True, deterministic=deterministic, **scales)


def test_out_in_bf16(backend):
    inputs, scales = dense_case(backend, 2, 150)
    out = torch.full_like(inputs.dout, torch.nan)
    results = run_fp8(backend, inputs, out=out, deterministic=True, **scales)
    assert results["out"] is out
    assert_identical(results, check_fp8(backend, inputs, deterministic=True, **scales))


@pytest.mark.memcheck
@both_routes
def test_every_option_with_out_in_fp16(backend, deterministic):
    inputs = packed_inputs(backend, [0, 150, 151, 300], [0, 400, 700, 849], dtype=torch.float16)
    inputs, scales = quantised(with_sinks(with_key_range(inputs, "prefix_lm")), q=True)
    options = {"window": (200, 3), "scale": 0.2, "softcap": 8.0, "deterministic": deterministic}
    out = torch.full_like(inputs.dout, torch.nan)
    assert check_fp8(backend, inputs, out=out, **options, **scales)["out"] is out


@both_routes
@pytest.mark.parametrize("scale", [0.0, 0.3, 0.7])
def test_flat_and_peaked_scores(backend, deterministic, scale):
    inputs, scales = dense_case(backend, 2, 130, 600)
    check_fp8(backend, inputs, scale=scale, deterministic=deterministic, **scales)


def with_scores_raised(inputs, rise):
    """Add `rise`, a number for each key, to the scores."""
    inputs.q[..., 0], inputs.k[..., 0] = 8, (rise * inputs.q.shape[-1] ** 0.5 / 8)[:, None]
    return inputs


@both_routes
@pytest.mark.parametrize("peak", [0, 300, 599], ids=["first", "middle", "last"])
def test_one_key_far_above_the_others(backend, deterministic, peak):
    rise = 8.0 * (torch.arange(600, device=backend.device) == peak)
    inputs = with_scores_raised(dense_inputs(backend, 1, 130, 600, dim=128), rise)
    inputs, _ = quantised(inputs, "default", q=True)
    check_fp8(backend, inputs, deterministic=deterministic)


@pytest.mark.needs("cuda")
@both_routes
@pytest.mark.parametrize("first_key_rise", [0.0, 10.0], ids=["flat", "attention_sink"])
def test_128k_keys(backend, deterministic, first_key_rise):
    # The values share a sign, so a sum that is truncated or a tail that underflows shows as a bias.
    inputs = dense_inputs(backend, 1, 70, 131_072, heads=2, kv_heads=1, dim=128)
    rise = first_key_rise * (torch.arange(131_072, device=backend.device) == 0)
    inputs = with_scores_raised(inputs._replace(v=inputs.v + 2), rise)
    inputs, _ = quantised(inputs, "default", q=True)
    check_fp8(backend, inputs, causal=True, deterministic=deterministic)


@pytest.mark.needs("first_choice")
def test_the_bound_is_tight_enough_to_show_a_factor_that_is_wrong_by_a_tenth(backend):
    inputs = dense_inputs(backend, 1, 64, 300, dim=128).map(lambda x: to_fp8(x).double())
    results = naive_attention(inputs, torch.float32, fp8_probs=True).results
    assert_matches_fp8_products(results, inputs)
    with pytest.raises(pytest.fail.Exception, match="wrong: out;"):
        assert_matches_fp8_products(results | {"out": 1.1 * results["out"]}, inputs)
