"""Forward-mode AD gives the tangent or an error, and never 0."""

import functools

import pytest
import torch
from torch.autograd import forward_ad

import fa_core as fa

from ..forward_mode import assert_backward_refuses_a_tangent, assert_refuses_tangents
from .harness import dense_inputs, packed_inputs
from .harness.kvcache import cache_inputs


def floats(inputs, *names):
    return {name: getattr(inputs, name) for name in names}


@pytest.mark.parametrize("extra", [None, "sinks", "bias"])
def test_attention(backend, extra):
    tensors = floats(dense_inputs(backend, 1, 4), "q", "k", "v")
    if extra:
        tensors[extra] = tensors["q"].new_ones(4)
    function = functools.partial(fa.attention, backend=backend.name)
    function(**tensors)  # a call that repeats this one may take the fast path
    assert_refuses_tangents("attention", function, tensors)
    assert_backward_refuses_a_tangent("attention", function, tensors)


def test_packed_attention_with_alibi(backend):
    inputs = packed_inputs(backend, [0, 3, 5], [0, 3, 5])
    lengths = {"cu_seqlens_q": inputs.cu_seqlens_q, "cu_seqlens_k": inputs.cu_seqlens_k}
    function = functools.partial(fa.attention_varlen, **lengths, backend=backend.name)
    tensors = floats(inputs, "q", "k", "v") | {"alibi_slopes": inputs.q.new_ones(4)}
    assert_refuses_tangents("attention", function, tensors)


def test_a_kv_cache(backend):
    inputs = cache_inputs(backend, [5, 3])
    function = functools.partial(
        fa.attention_with_kvcache, cache_seqlens=inputs.cache_seqlens, backend=backend.name
    )
    tensors = floats(inputs, "q", "k_cache", "v_cache")
    assert_refuses_tangents("attention_with_kvcache", function, tensors)

    # PyTorch cannot map an op that writes to its inputs.
    appending = functools.partial(function, **tensors)
    new = floats(inputs, "k", "v")
    assert_refuses_tangents("attention_with_kvcache", appending, new, mappable=False)
    with forward_ad.dual_level():
        without_tangents = appending(**new)
    assert torch.equal(without_tangents, appending(**new))


def test_merging_gives_the_tangent(backend):
    outs = torch.randn(2, 1, 3, 2, 4, dtype=torch.float64, device=backend.device)
    lses = torch.randn_like(outs[..., 0].mT)
    parts = (outs.requires_grad_(), lses.requires_grad_())
    assert torch.autograd.gradcheck(fa.merge_attention, parts, check_forward_ad=True)
