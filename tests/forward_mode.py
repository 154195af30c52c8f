"""The ways in which a tangent can reach a function of one tensor."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import jacfwd, jvp, vmap


def dual(function, x):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(x, torch.ones_like(x)))


def transform(function, x):
    jvp(function, (x,), (torch.ones_like(x),))


def mapped(function, x):
    transform(vmap(function), x[None])


def outer_level(function, x):
    """The inner transform, in which the function runs, gives its input no tangent."""
    one = x.new_ones(())
    transform(lambda x: jvp(lambda factor: factor * function(x), (one,), (one,))[1], x)


def jacobian(function, x):
    jacfwd(lambda factor: function(factor * x))(x.new_ones(()))


WAYS = (dual, torch.no_grad()(dual), transform, outer_level, jacobian)


def refused(name):
    return pytest.raises(NotImplementedError, match=f"{name} has no forward-mode derivative")


def assert_refuses_tangents(name, function, tensors, mappable=True):
    """On each of the tensors, which `function` takes by keyword, and in every way."""
    for key, x in tensors.items():
        for way in (*WAYS, mapped) if mappable else WAYS:
            with refused(name):
                way(lambda x, key=key: function(**{**tensors, key: x}), x)


def assert_backward_refuses_a_tangent(name, function, tensors):
    leaves = {key: x.detach().requires_grad_() for key, x in tensors.items()}
    out = function(**leaves)
    with refused(name):
        dual(lambda dout: torch.autograd.grad(out, list(leaves.values()), dout), out.detach())
