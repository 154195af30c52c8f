"""Scale, softcap, sinks, the gradient through lse, and scores of unusual size."""

import math

import pytest
import torch

from .harness import (
    MAIN_DIMS,
    attend,
    check,
    dense_inputs,
    packed_inputs,
    with_dlse,
    with_key_range,
    with_sinks,
)

main_dims = pytest.mark.parametrize("dim", MAIN_DIMS)
causal_or_not = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


@pytest.mark.parametrize("scale", [0.0, -0.1, 0.01, 1.0])
@causal_or_not
@main_dims
def test_scale(backend, dim, causal, scale):
    # A masked score times such a scale is NaN or +inf, if the mask comes first.
    check(backend, dense_inputs(backend, 1, 330, 270, dim=dim), causal=causal, scale=scale)


@main_dims
def test_float16_inputs_times_three(backend, dim):
    inputs = dense_inputs(backend, 2, 300, dim=dim, dtype=torch.float16)
    check(backend, inputs.map(lambda x: 3 * x))


@pytest.mark.parametrize("shift", [-150, 150])
@causal_or_not
def test_scores_far_from_zero(backend, causal, shift):
    # exp(150) overflows fp32. So does exp(0 - lse) for a key past the end, where lse is -150.
    inputs = dense_inputs(backend, 2, 200, 300, dim=128, dtype=torch.float16)
    inputs.q[..., 0] = 40
    inputs.k[..., 0] = shift * math.sqrt(128) / 40
    check(backend, inputs, causal=causal)


@pytest.mark.parametrize("slope", [-1, 1], ids=["falling", "rising"])
@main_dims
def test_row_maximum_moves_from_tile_to_tile(backend, dim, slope):
    inputs = dense_inputs(backend, 1, 200, 900, dim=dim, dtype=torch.float16)
    # Over the keys, the scores of the first row stay level and those of the last drift by 40.
    inputs.q[..., 0] = torch.linspace(0, math.sqrt(dim), 200, device=backend.device)[:, None]
    inputs.k[..., 0] = slope * torch.linspace(-20, 20, 900, device=backend.device)[:, None]
    check(backend, inputs)


@pytest.mark.parametrize("jump", [9, 14, 200])
@pytest.mark.parametrize(
    ("dim", "dtype", "softcap"),
    [
        *((dim, torch.float16, None) for dim in MAIN_DIMS),
        (104, torch.bfloat16, None),
        (128, torch.bfloat16, 50.0),
    ],
    ids=str,
)
def test_a_late_key_stands_out_for_a_few_rows(backend, dim, dtype, softcap, jump):
    # A kernel may assume that the maximum stays put. exp(14) overflows fp16, and exp(200) fp32.
    inputs = dense_inputs(backend, 1, 200, 900, dim=dim, dtype=dtype)
    inputs.q[..., :2] = inputs.k[..., :2] = 0
    inputs.q[:, [3, 70, 77, 199], :, :2] = math.sqrt(dim)
    # In one column, their large terms of dq would cancel and leave only rounding to compare.
    inputs.k[:, 300, :, 0], inputs.k[:, 555, :, 1] = jump, jump + 1
    check(backend, inputs, softcap=softcap)


@pytest.mark.parametrize("lead", [8, 10, 13, 40, 100])
@pytest.mark.parametrize(("seq_k", "key"), [(64, 63), (250, 249), (1024, 1023), (1024, 500)])
@main_dims
def test_a_row_returns_the_value_that_all_keys_have(backend, dim, seq_k, key, lead):
    # A dominant weight that is rounded for PV, but not for the sum, moves the output by an ulp.
    inputs = dense_inputs(backend, 1, 200, seq_k, dim=dim)
    inputs.q[..., 0], inputs.k[..., 0] = math.sqrt(dim), 0
    inputs.k[:, key, :, 0] = lead
    inputs.v.fill_(1.9)
    out, _ = attend(backend.name, inputs)
    assert (out == inputs.v[0, 0, 0, 0]).all()


@pytest.mark.parametrize("factor", [300, 30_000])
@pytest.mark.parametrize("seq_q", [2304, 3], ids=["training", "decoding"])
def test_huge_scores_pick_the_largest_key(backend, seq_q, factor):
    inputs = dense_inputs(backend, 1, seq_q, 2304, heads=2, dim=128)
    inputs = inputs._replace(q=factor * inputs.q, k=factor * inputs.k)
    out, lse = attend(backend.name, inputs, causal=True)
    q, k, v = (x[0].transpose(0, 1).double() for x in inputs[:3])
    hidden = torch.ones_like(q[0] @ k[0].T, dtype=torch.bool).triu(2305 - seq_q)
    top = (q @ k.mT / math.sqrt(128)).masked_fill(hidden, -math.inf).topk(2)
    largest, second = top.values.unbind(-1)
    # Closer than this, fp32 cannot order two scores, or the second has a visible weight.
    is_clear = largest - second > 20 + 1e-5 * largest.abs()
    assert is_clear.float().mean() > 0.99
    expected = v.gather(1, top.indices[..., :1].expand(-1, -1, 128))
    assert torch.equal(out[0].transpose(0, 1)[is_clear].double(), expected[is_clear])
    assert out.isfinite().all()
    torch.testing.assert_close(lse[0].double(), largest, rtol=1e-5, atol=1e-5 * factor**2)


def test_equal_huge_scores_share_the_weight(backend):
    inputs = dense_inputs(backend, 1, 200, 1024, dim=128)
    inputs = inputs._replace(q=30_000 * inputs.q, k=30_000 * inputs.k[:, :1].expand_as(inputs.k))
    out, _ = attend(backend.name, inputs)
    mean = inputs.v.float().mean(1, keepdim=True).repeat_interleave(2, dim=2)
    torch.testing.assert_close(out, mean.to(out.dtype).expand_as(out))


@pytest.mark.parametrize("factor", [3, 10, 300])
@main_dims
def test_peaked_scores(backend, dim, factor):
    inputs = dense_inputs(backend, 1, backend.size(2304, cpu=500), heads=2, dim=dim)
    check(backend, inputs._replace(q=factor * inputs.q, k=factor * inputs.k), causal=True)


def test_softcap_at_model_size(backend):
    heads = backend.size(32, cpu=1)
    inputs = dense_inputs(backend, 2, 1024, heads=heads, kv_heads=heads, dim=128)
    check(backend, inputs, causal=True, softcap=10.0)


@pytest.mark.parametrize(("softcap", "scale"), [(1.5, None), (30.0, 1.0), (5.0, -0.2), (5.0, 0.0)])
@main_dims
def test_softcap_with_a_window(backend, dim, softcap, scale):
    inputs = with_dlse(dense_inputs(backend, 1, 330, 270, dim=dim))
    check(backend, inputs, window=(150, 10), softcap=softcap, scale=scale)


def test_softcap_does_not_unmask_the_last_tile(backend):
    # tanh turns -inf into -1.
    check(backend, dense_inputs(backend, 2, 200, 131, dtype=torch.float16), softcap=1.0)


@causal_or_not
@main_dims
def test_gradient_through_lse(backend, dim, causal):
    check(backend, with_dlse(dense_inputs(backend, 2, 270, 200, dim=dim)), causal=causal)


@pytest.mark.parametrize("dlse", [False, True], ids=["out", "out_and_lse"])
@pytest.mark.parametrize(("seq_q", "seq_k"), [(200, 330), (400, 130)])
@main_dims
def test_sinks(backend, dim, seq_q, seq_k, dlse):
    inputs = with_sinks(dense_inputs(backend, 2, seq_q, seq_k, heads=6, dim=dim))
    check(backend, with_dlse(inputs) if dlse else inputs, window=(127, 0))


@main_dims
def test_sinks_far_from_the_scores(backend, dim):
    inputs = dense_inputs(backend, 2, 200, 150, heads=8, dim=dim)
    logits = [-math.inf, -120.0, 120.0, 0.0, 1.0, 2.0, 3.0, 4.0]
    results = check(backend, with_dlse(with_sinks(inputs, logits)), causal=True)
    assert results["dsinks"][0] == 0


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_sinks_are_not_scaled(backend, scale):
    check(backend, with_sinks(dense_inputs(backend, 2, 200, heads=8)), causal=True, scale=scale)


def test_sinks_in_the_dtype_of_the_model(backend):
    inputs = with_sinks(dense_inputs(backend, 2, 200, heads=8))
    strided = inputs.sinks.to(inputs.q.dtype).repeat_interleave(2)[::2]
    check(backend, inputs._replace(sinks=strided), causal=True)


def test_sinks_reach_rows_without_keys_but_not_padding(backend):
    inputs = packed_inputs(backend, [10, 150, 200, 330], [0, 90, 90, 300], total_q=400, heads=6)
    inputs = with_dlse(with_sinks(inputs))
    lse = check(backend, inputs)["lse"]
    torch.testing.assert_close(lse[:, 150:200], inputs.sinks[:, None].expand(-1, 50))
    assert torch.isneginf(lse[:, :10]).all()
    assert torch.isneginf(lse[:, 330:]).all()


@pytest.mark.parametrize("pattern", ["prefix_lm", "scattered", "empty_middle"])
@main_dims
def test_every_option_at_once(backend, dim, pattern):
    cu_q, cu_k = [0, 300, 300, 310, 500], [0, 420, 450, 450, 600]
    inputs = packed_inputs(backend, cu_q, cu_k, total_q=520, heads=6, dim=dim, dtype=torch.float16)
    inputs = with_dlse(with_sinks(with_key_range(inputs, pattern)))
    check(backend, inputs, window=(200, 30), scale=0.15, softcap=4.0, deterministic=True)
