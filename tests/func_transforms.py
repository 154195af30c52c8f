"""`torch.func` against plain autograd, one sample at a time."""

import torch
from torch.func import grad, vjp, vmap

SAMPLES = 3


def assert_same(got, expected):
    """To a 16-bit rounding at each tensor's magnitude: kernels order their sums by the batch."""
    assert got.keys() == expected.keys()
    for name, x in expected.items():
        assert x.any(), name
        ulp = torch.finfo(torch.bfloat16).eps * x.abs().max().item()
        torch.testing.assert_close(got[name], x, rtol=0, atol=ulp, msg=lambda m, n=name: n + m)


def loss_of(function):
    def loss(floats, others):
        results = function(**floats, **others)
        results = results if isinstance(results, tuple) else (results,)
        return sum(x.float().square().sum() for x in results)

    return loss


def by_autograd(loss, floats, others):
    leaves = {name: x.detach().requires_grad_() for name, x in floats.items()}
    gradients = torch.autograd.grad(loss(leaves, others), list(leaves.values()))
    return dict(zip(leaves, gradients, strict=True))


def sample(tensors, index, shared=()):
    return {name: x[0 if name in shared else index] for name, x in tensors.items()}


def stacked(parts):
    return {name: torch.stack([part[name] for part in parts]) for name in parts[0]}


def assert_grad_and_vjp_match(function, floats, others):
    """Here and below, each tensor has a first axis of `SAMPLES`."""
    loss, floats, others = loss_of(function), sample(floats, 0), sample(others, 0)
    expected = by_autograd(loss, floats, others)
    assert_same(grad(loss)(floats, others), expected)

    value, pull_back = vjp(lambda floats: loss(floats, others), floats)
    with torch.no_grad():
        assert_same(pull_back(torch.ones_like(value))[0], expected)
    # Only the backward is mapped, as in `jacrev`.
    factors = value.new_tensor([1, -2])
    scaled = stacked([{name: x * factor for name, x in expected.items()} for factor in (1, -2)])
    assert_same(vmap(pull_back)(factors)[0], scaled)


def assert_per_sample_gradients_match(function, floats, others, shared=()):
    loss = loss_of(function)
    samples = [[sample(x, i, shared) for x in (floats, others)] for i in range(SAMPLES)]
    expected = stacked([by_autograd(loss, *inputs) for inputs in samples])

    dims = tuple({name: None if name in shared else 1 for name in x} for x in (floats, others))
    inputs = [
        {name: x[0] if name in shared else x.movedim(0, 1) for name, x in tensors.items()}
        for tensors in (floats, others)
    ]
    assert_same(vmap(grad(loss), dims)(*inputs), expected)
    total = grad(lambda *inputs: vmap(loss, dims)(*inputs).sum())(*inputs)
    mapped = floats.keys() - set(shared)
    assert_same({x: total[x].movedim(1, 0) for x in mapped}, {x: expected[x] for x in mapped})
