"""A large finite bias on all keys of a row. It absorbs the scores, and the lse loses their sum."""

import pytest
import torch

from .harness import MAIN_DIMS, attend, dense_inputs, run

ROWS = [0, 5, 64, 129, 300, 301, 400, 511]


@pytest.mark.parametrize("value", [-1e4, -1e7, -1e9, -1e30, 1e9])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dim", MAIN_DIMS)
def test_both_passes_use_the_same_weights(backend, dim, deterministic, value):
    inputs = dense_inputs(backend, 1, 512, dim, heads=2, dim=dim)
    # Now a row of the output is that row's weights, and a column of dv is one row's as well.
    inputs.v[0] = torch.eye(dim)[:, None]
    inputs.dout.zero_()
    inputs.dout[0, ROWS, :, range(len(ROWS))] = 1
    bias = inputs.q.new_zeros(512, dim, dtype=torch.float32)
    bias[ROWS] = value
    results = run(backend, inputs._replace(bias=bias), deterministic=deterministic)

    forward, backward = results["out"][0, ROWS], results["dv"][0, :, :, : len(ROWS)]
    torch.testing.assert_close(backward.permute(2, 1, 0), forward)
    torch.testing.assert_close(forward.sum(-1), torch.ones_like(forward[..., 0]))


@pytest.mark.parametrize("causal", [False, True])
def test_gradients_are_those_of_even_weights(backend, causal):
    inputs = dense_inputs(backend, 1, 512, heads=2, dim=128)
    bias = inputs.q.new_zeros(512, 512)
    bias[ROWS] = -1e9
    hidden = run(backend, inputs._replace(bias=bias), causal=causal)

    q, k, v = leaves = [x.float().requires_grad_() for x in inputs[:3]]
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * 128**-0.5 + bias.float()
    later = torch.ones_like(bias, dtype=torch.bool).triu(1) & causal
    out = torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(later, -torch.inf).softmax(-1), v)
    expected = (out, *torch.autograd.grad(out, leaves, inputs.dout.float()))
    for name, right in zip(("out", "dq", "dk", "dv"), expected, strict=True):
        assert (hidden[name] - right).norm() < torch.finfo(torch.bfloat16).eps * right.norm(), name


def test_splits_of_uneven_size_are_weighed_by_their_keys(backend):
    inputs = dense_inputs(backend, 1, 1, 1100, heads=2, dim=128)
    out, _ = attend(backend.name, inputs._replace(bias=inputs.q.new_full((1100,), -1e9)))
    torch.testing.assert_close(out, inputs.v.float().mean(1, keepdim=True).to(out.dtype))


def test_with_a_bias_even_huge_scores_have_their_weights_in_the_backward(backend):
    inputs = dense_inputs(backend, 1, 300, heads=2, dim=128)
    bias = inputs.q.new_zeros(300)
    results = run(backend, inputs._replace(q=3e4 * inputs.q, k=3e4 * inputs.k, bias=bias))
    # Each row's weights sum to 1, so the keys share out all of dout.
    shared, given = (x.float().sum(1) for x in (results["dv"], inputs.dout))
    assert (shared - given).norm() < torch.finfo(torch.bfloat16).eps * given.norm()
