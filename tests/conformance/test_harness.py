"""The harness itself: the oracle is right, and a wrong result does not get past it."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from .harness import assert_matches, dense_inputs, run, with_sinks
from .harness.memory import fill_free_memory_with_nan
from .harness.oracle import naive_attention


def test_oracle_agrees_with_pytorch(backend):
    inputs = dense_inputs(backend, 2, 50, dtype=torch.float64)
    q, k, v = (x.detach().requires_grad_() for x in inputs[:3])
    out = scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, enable_gqa=True
    ).transpose(1, 2)
    out.backward(inputs.dout)
    results = naive_attention(inputs, torch.float64, causal=True).results
    del results["lse"]
    torch.testing.assert_close(results, {"out": out, "dq": q.grad, "dk": k.grad, "dv": v.grad})


@pytest.mark.parametrize("spoil", [lambda x: x * 1.05, lambda x: x * torch.nan], ids=["5%", "nan"])
@pytest.mark.parametrize("name", ["out", "lse", "dq", "dk", "dv", "dsinks"])
def test_a_spoiled_result_fails_and_is_named(backend, name, spoil):
    inputs = with_sinks(dense_inputs(backend, 2, 150))
    results = run(backend, inputs, causal=True)
    results[name] = spoil(results[name])
    with pytest.raises(pytest.fail.Exception, match=f"wrong: {name};"):
        assert_matches(results, inputs, causal=True)


def test_a_window_one_key_too_wide_fails(backend):
    inputs = dense_inputs(backend, 2, 400)
    with pytest.raises(pytest.fail.Exception, match="wrong: out lse dq dk dv;"):
        assert_matches(run(backend, inputs, window=(201, 0)), inputs, window=(200, 0))


def test_a_masked_row_must_be_exactly_zero(backend):
    inputs = dense_inputs(backend, 2, 40, 30)
    results = run(backend, inputs, causal=True)
    results["dq"][1, 3:6] = 1e-20
    with pytest.raises(pytest.fail.Exception, match="batch 1 of 2; row 3-5 of 40"):
        assert_matches(results, inputs, causal=True)


@pytest.mark.needs("cuda")
def test_free_memory_holds_nan(backend):
    sizes = [100, 100_000, 10_000_000]
    device = torch.device("cuda", torch.cuda.current_device())
    for size in sizes:
        torch.zeros(size, device=device)  # leaves a free block that is not NaN
    fill_free_memory_with_nan(device)
    fresh = [torch.empty(size, device=device) for size in sizes]
    assert all(tensor.isnan().all() for tensor in fresh)
