"""The transforms of `torch.func`."""

import functools

import pytest
import torch

import fa_linear
from fa_linear.delta import reference

from .. import func_transforms as transforms
from ..forward_mode import refused

CASES = ["delta", "delta-packed", "conv", "conv-packed", "norm"]


def case(name, device):
    """A function, its differentiable tensors and its others."""
    torch.manual_seed(0)
    normal = functools.partial(torch.randn, transforms.SAMPLES, device=device)
    batch, others = 2, {}
    if name.endswith("packed"):
        batch = 1
        others["cu_seqlens"] = torch.tensor([[0, n, 70] for n in (3, 40, 66)], device=device)
    if name.startswith("delta"):
        floats = {key: normal(batch, 70, 1, 64).bfloat16() for key in "qkv"}
        floats |= {"g": -normal(batch, 70, 1).abs(), "beta": normal(batch, 70, 1).sigmoid()}
        floats["initial_state"] = normal(2, 1, 64, 64)
        options = {"normalize_qk": True, "return_final_state": True}
        return functools.partial(fa_linear.gated_delta_rule, **options), floats, others
    floats = {"x": normal(batch, 70, 64).bfloat16()}
    if name.startswith("conv"):
        floats |= {"weight": normal(64, 4), "bias": normal(64), "initial_state": normal(2, 64, 3)}
        return functools.partial(fa_linear.causal_conv1d, return_final_state=True), floats, others
    floats |= {"gate": normal(batch, 70, 64).bfloat16(), "weight": normal(64)}
    return fa_linear.gated_rms_norm, floats, others


@pytest.mark.parametrize("name", CASES)
def test_grad_and_vjp(device, name):
    transforms.assert_grad_and_vjp_match(*case(name, device))


@pytest.mark.parametrize("shared", [(), ("weight", "bias", "initial_state", "cu_seqlens")])
@pytest.mark.parametrize("name", CASES)
def test_per_sample_gradients(device, name, shared):
    transforms.assert_per_sample_gradients_match(*case(name, device), shared)


def test_per_sample_gradients_of_a_layer(device):
    torch.manual_seed(0)
    layer = fa_linear.nn.GatedDeltaNet(64, 1, 1, 64, 64, device=device, dtype=torch.bfloat16)
    weights = {name: x.detach() for name, x in layer.named_parameters()}
    xs = torch.randn(2, 1, 9, 64, device=device).bfloat16()

    def loss(weights, x):
        return torch.func.functional_call(layer, weights, (x,)).float().square().sum()

    expected = transforms.stacked([transforms.by_autograd(loss, weights, x) for x in xs])
    transforms.assert_same(torch.vmap(torch.func.grad(loss), (None, 0))(weights, xs), expected)


@pytest.mark.parametrize("name", ["delta", "conv", "norm"])
def test_second_derivatives_are_refused(device, name):
    function, floats, _ = case(name, device)
    loss, floats = transforms.loss_of(function), transforms.sample(floats, 0)

    def scaled(factor):
        return loss({key: x * factor for key, x in floats.items()}, {})

    one = torch.ones((), device=device)
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.func.grad(torch.func.grad(scaled))(one)
    with refused(getattr(function, "func", function).__name__):
        torch.func.hessian(scaled)(one)


def test_a_pull_back_hands_the_kernels_tensors_with_memory(monkeypatch):
    """The reference would take the wrappers that `vjp` has saved, but a kernel cannot."""
    function, floats, _ = case("delta", "cpu")
    addresses, backward = [], reference.backward

    def reading(chunk, call, *gradients):
        addresses.extend(x.data_ptr() for x in call[:5])
        return backward(chunk, call, *gradients)

    monkeypatch.setattr(reference, "backward", reading)
    results, pull_back = torch.func.vjp(lambda x: function(**x), transforms.sample(floats, 0))
    with torch.no_grad():
        pull_back(results)
    assert len(addresses) == 5
