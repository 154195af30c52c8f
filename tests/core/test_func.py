"""The transforms of `torch.func`, on the GPU if there is one."""

import functools

import pytest
import torch
from torch.func import grad, hessian, vmap

import fa_core as fa
from fa_core.backend import batching

from .. import func_transforms as transforms
from ..forward_mode import refused
from ..func_transforms import SAMPLES, assert_same, by_autograd, loss_of, sample, stacked

CASES = ["plain", "sinks", "bias", "mask", "alibi", "key_range", "packed"]


def case(name, device):
    """A function, its differentiable tensors and its others."""
    normal = functools.partial(torch.randn, SAMPLES, device=device)
    shapes = {"q": (2, 5, 4, 64), "k": (2, 7, 2, 64), "v": (2, 7, 2, 64)}
    floats = {key: normal(*shape).bfloat16() for key, shape in shapes.items()}
    function, others = fa.attention, {}
    if name == "sinks":
        floats["sinks"] = normal(4)
    elif name == "bias":
        floats["bias"] = normal(4, 1, 7)
    elif name == "mask":
        others["bias"] = (normal(5, 7) > 0) | (torch.arange(7, device=device) == 0)
    elif name == "alibi":
        others["alibi_slopes"] = normal(4).abs()
    elif name == "key_range":
        ends = torch.randint(2, 8, (SAMPLES, 2, 5), device=device)
        others["key_range"] = torch.stack([ends * 0, ends], -1)
    elif name == "packed":
        function, floats = fa.attention_varlen, {key: x.flatten(1, 2) for key, x in floats.items()}
        others["cu_seqlens_q"] = torch.tensor([[0, n, 10] for n in (3, 4, 5)], device=device)
        others["cu_seqlens_k"] = torch.tensor([[0, n, 14] for n in (7, 6, 8)], device=device)
    return functools.partial(function, causal=True, return_lse=True), floats, others


@pytest.mark.parametrize("name", CASES)
def test_grad_and_vjp(device, launches, name):
    transforms.assert_grad_and_vjp_match(*case(name, device))
    assert "backward" in launches


@pytest.mark.parametrize("shared", [(), ("k", "v", "sinks", "bias", "alibi_slopes", "key_range")])
@pytest.mark.parametrize("name", CASES)
def test_per_sample_gradients(device, launches, name, shared):
    transforms.assert_per_sample_gradients_match(*case(name, device), shared)
    assert "backward" in launches


@pytest.mark.parametrize("name", ["plain", "mask", "alibi", "key_range"])
def test_samples_share_one_launch(device, launches, name):
    function, floats, others = case(name, device)
    vmap(grad(loss_of(function)))(floats, others)
    assert launches == ["forward", "backward"]


def test_nested_maps(device):
    function, floats, _ = case("plain", device)
    loss = loss_of(function)
    pairs = {name: x[:, :, None] for name, x in floats.items()}
    got = vmap(vmap(grad(loss)))(pairs, {})
    expected = stacked([by_autograd(loss, sample(floats, i), {}) for i in range(SAMPLES)])
    assert_same({name: x[:, :, 0] for name, x in got.items()}, expected)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_the_randomness_of_vmap(device, randomness):
    q, k, v = sample(case("plain", device)[1], 0).values()

    def total(v):
        out = fa.attention(q, k, v, dropout_p=0.5)
        return out.float().sum(), out

    ones = torch.ones_like(v).expand(2, *v.shape)
    dv, out = vmap(grad(total, has_aux=True), randomness=randomness)(ones)
    assert torch.equal(out[0], out[1]) == (randomness == "same")
    # Both are the sum of a sequence's kept weights, if the backward drops what the forward did.
    assert_same({"kept": dv.float().sum((2, 3))}, {"kept": out.float().sum((2, 3))})


def test_a_tensor_that_no_rule_names_makes_vmap_loop():
    with torch.library._scoped_library("fa_test_batching", "DEF") as library:
        library.define("add(Tensor x, Tensor? later=None) -> Tensor")
        library.impl("add", lambda x, later=None: x + later, "CompositeExplicitAutograd")
        add = torch.ops.fa_test_batching.add.default
        batching.register(library, add, lambda _: batching.Folding(("x",)))
        x, later = torch.randn(2, SAMPLES, 2, 4)
        assert torch.equal(vmap(add)(x, later), x + later)
        assert torch.equal(vmap(add, (0, None))(x, later[0]), x + later[0])


def test_compiled_per_sample_gradients(device):
    function, floats, others = case("plain", device)
    per_sample = vmap(grad(loss_of(function)))
    compiled = torch.compile(per_sample, backend="aot_eager", fullgraph=True)
    assert_same(compiled(floats, others), per_sample(floats, others))


def test_autograd_outside_a_transform_sees_the_op(device):
    function, floats, _ = case("plain", device)
    loss, floats = loss_of(function), sample(floats, 0)

    def through_transform(floats, others):
        return torch.func.grad_and_value(loss)(floats, others)[1]

    assert_same(by_autograd(through_transform, floats, {}), by_autograd(loss, floats, {}))


def test_what_has_no_derivative_is_refused(device):
    q, k, v = sample(case("plain", device)[1], 0).values()

    def total(factor, slopes=None):
        return fa.attention(q * factor, k, v, alibi_slopes=slopes).sum()

    with pytest.raises(RuntimeError, match="no double backward"):
        grad(grad(total))(q.new_ones(()))
    with refused("attention"):
        hessian(total)(q.new_ones(()))
    with pytest.raises(ValueError, match="alibi_slopes must not require a gradient"):
        grad(lambda slopes: vmap(total, (None, 0))(1, slopes).sum())(q.new_ones(2, 4))
    with pytest.raises(ValueError, match="at least one sample"):
        vmap(lambda q: fa.attention(q, k, v))(q[None][:0])
