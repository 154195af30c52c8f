"""The delta rule's errors, its reference in wide dtypes, and the yardstick of the other tests."""

import pytest
import torch

from fa_linear import gated_delta_rule

from . import compare, delta_oracle
from .delta_harness import assert_matches, call, check, make_inputs, model, run

PACKED = {"cu_seqlens": [3, 70, 70, 140], "normalize_qk": True}
dense_and_packed = pytest.mark.parametrize("options", [{}, PACKED], ids=["dense", "packed"])


@dense_and_packed
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_reference_in_wide_dtypes(dtype, options):
    check(make_inputs("cpu", heads=(2, 6), dims=(20, 300), dtype=dtype, **options))


def test_the_reference_takes_a_gate_of_minus_infinity_as_a_reset():
    inputs = make_inputs("cpu", dtype=torch.float64)
    inputs.g[:, 80] = -torch.inf
    compare.assert_matches(run(inputs), model(delta_oracle.recurrence, inputs, torch.float64))


@dense_and_packed
def test_the_yardstick_is_the_recurrence_but_for_rounding(options):
    inputs = make_inputs("cpu", **options)
    exact = model(delta_oracle.recurrence, inputs, torch.float64)
    compare.assert_matches(model(delta_oracle.chunked, inputs, torch.float64), exact)
    for name, x in model(delta_oracle.chunked, inputs, torch.bfloat16).items():
        assert compare.rms(x - exact[name]) < 0.008 * compare.rms(exact[name]), name


def test_an_error_of_3_percent_in_any_result_is_caught():
    inputs = make_inputs("cpu")
    wrong = {name: 1.03 * x for name, x in run(inputs).items()}
    with pytest.raises(pytest.fail.Exception, match="right: none"):
        assert_matches(wrong, inputs)


WRONG_CALLS = [
    (TypeError, "q must be a tensor, got NoneType", lambda x: {"q": None}),
    (TypeError, "g must have a floating-point dtype", lambda x: {"g": x.g.int()}),
    (TypeError, "v must have q's dtype, torch.bfloat16", lambda x: {"v": x.v.half()}),
    (ValueError, "beta must be on cpu", lambda x: {"beta": x.beta.to("meta")}),
    (ValueError, r"q must have 4 dimensions \(batch, seq, heads, dk\)", lambda x: {"q": x.q[0]}),
    (ValueError, r"k must have shape .* = \(2, 5, 2, 32\)", lambda x: {"k": x.k[..., :8]}),
    (ValueError, r"v must have shape .*, got \(2, 4, 4, 24\)", lambda x: {"v": x.v[:, 1:]}),
    (ValueError, r"g must have shape \(batch, seq, v_heads\)", lambda x: {"g": x.g[..., :2]}),
    (ValueError, "v must have a head dim of at least 1", lambda x: {"v": x.v[..., :0]}),
    (
        ValueError,
        "v must have a multiple of q's 2 heads, got 3",
        lambda x: {"v": x.v[:, :, :3], "g": x.g[..., :3], "beta": x.beta[..., :3]},
    ),
    (ValueError, "initial_state must have shape", lambda x: {"initial_state": x.initial_state.mT}),
    (ValueError, "batch size must be 1, got 2", lambda x: {"cu_seqlens": torch.tensor([0, 5])}),
    (TypeError, "cu_seqlens must have an integer dtype", lambda x: {"cu_seqlens": torch.ones(2)}),
    (TypeError, "cu_seqlens must be a tensor, got list", lambda x: {"cu_seqlens": [0, 5]}),
    (ValueError, "cu_seqlens must have shape", lambda x: {"cu_seqlens": torch.tensor([[0, 5]])}),
    (ValueError, "scale must be finite", lambda x: {"scale": float("nan")}),
    (TypeError, "normalize_qk must be True or False", lambda x: {"normalize_qk": 1}),
    (TypeError, "return_final_state must be True or", lambda x: {"return_final_state": None}),
]


@pytest.mark.parametrize(("error", "message", "change"), WRONG_CALLS)
def test_a_wrong_call_names_the_argument(error, message, change):
    inputs = make_inputs("cpu", 2, 5, heads=(2, 4))
    arguments = dict(zip(("q", "k", "v", "g", "beta"), inputs, strict=False))
    with pytest.raises(error, match=message):
        gated_delta_rule(**(arguments | change(inputs)))


@pytest.mark.cuda_only
@pytest.mark.parametrize("length", [0, 5])
def test_a_gpu_refuses_what_its_kernels_cannot_do(device, length):
    with pytest.raises(TypeError, match=r"q must have dtype .* on a GPU, got torch\.float32"):
        call(make_inputs(device, 1, length, dtype=torch.float32))
    with pytest.raises(ValueError, match="v must have a head dim of at most 256 on a GPU, got 257"):
        call(make_inputs(device, 1, length, dims=(64, 257)))


def test_meta_tensors_give_shapes():
    inputs = make_inputs("cpu", **PACKED).map(lambda x: x.to("meta"))
    results = run(inputs)
    assert results["out"].shape == results["dv"].shape == inputs.v.shape
    assert results["final_state"].shape == inputs.state_shape


def test_there_is_no_double_backward():
    inputs = make_inputs("cpu", 1, 5)
    out, _ = call(inputs._replace(q=inputs.q.requires_grad_()))
    (dq,) = torch.autograd.grad(out.sum(), inputs.q, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        dq.sum().backward()
