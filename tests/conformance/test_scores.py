"""Scale, softcap, sinks, the gradient through lse, and scores of unusual size."""

import math

import pytest
import torch

from .harness import (
    MAIN_DIMS,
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
