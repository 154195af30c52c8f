"""FlashAttention's underscored forward and backward, called as a ring calls them."""

import pytest
import torch

import fa_core as fa
from fa_core.compat import fa2, fa2_passes, fa3_passes

from .harness import assert_identical, assert_matches, dense_inputs, packed_inputs
from .harness.kvcache import int32

pytestmark = [pytest.mark.needs("first_choice"), pytest.mark.usefixtures("ran_on_the_backend")]


def fa2_options(x, causal=False, window=(-1, -1), softcap=0.0, dropout_p=0.0):
    lengths = () if x.cu_seqlens_q is None else (x.cu_seqlens_q, x.cu_seqlens_k, 99, 99)
    return (*lengths, dropout_p, None, causal, *window, softcap, x.alibi_slopes)


def fa2_forward(x, **options):
    is_dense = x.cu_seqlens_q is None
    function = fa2_passes._flash_attn_forward if is_dense else fa2_passes._flash_attn_varlen_forward
    return function(*x[:3], *fa2_options(x, **options), False)


def fa2_backward(x, out, lse, rng_state=None, **options):
    function = fa2_passes._flash_attn_varlen_backward
    if x.cu_seqlens_q is None:
        function = fa2_passes._flash_attn_backward
    gradients = buffers(x)
    tensors = (x.dout, *x[:3], out, lse, *gradients.values())
    function(*tensors, *fa2_options(x, **options), True, rng_state)
    return gradients


def buffers(x):
    """Strided, as the parts of one buffer for qkv are."""
    return {
        f"d{name}": torch.stack([getattr(x, name) * torch.nan] * 2, -3).select(-3, 1)
        for name in "qkv"
    }


def inputs_of(backend, packed):
    """The first rows see no key under a causal mask."""
    if packed:
        return packed_inputs(backend, [0, 9, 40], [0, 4, 50])
    return dense_inputs(backend, 2, 40, 33)


@pytest.mark.parametrize("packed", [False, True])
def test_fa2(backend, packed):
    x, options = inputs_of(backend, packed), {"causal": True, "window": (9, -1), "softcap": 5.0}
    out, lse, _, _ = fa2_forward(x, **options)
    assert lse.isposinf().any()
    results = {"out": out, "lse": lse.masked_fill(lse.isposinf(), -torch.inf)}
    assert_matches(results | fa2_backward(x, out, lse, **options), x, **options)


@pytest.mark.parametrize("packed", [False, True])
def test_fa3(backend, packed):
    x = inputs_of(backend, packed)
    shared = {"cu_seqlens_q": x.cu_seqlens_q, "cu_seqlens_k": x.cu_seqlens_k, "softmax_scale": 0.2}
    out, gradients = torch.empty_like(x.dout), buffers(x)
    _, lse, _, _ = fa3_passes._flash_attn_forward(*x[:3], out_=out, causal=True, **shared)
    fa3_passes._flash_attn_backward(x.dout, *x[:3], out, lse, is_causal=True, **gradients, **shared)
    assert_matches({"out": out, "lse": lse, **gradients}, x, causal=True, scale=0.2)


@pytest.mark.parametrize("alibi", [False, True])
def test_some_keys_get_their_gradients_from_the_results_over_all(backend, alibi):
    x = dense_inputs(backend, 2, 20, 48)
    if alibi:  # the last keys keep their distances from the rows
        x = x._replace(alibi_slopes=torch.linspace(0.01, 0.05, 4, device=backend.device))
    out, lse, _, _ = fa2_forward(x)
    gradients = fa2_backward(x, out, lse)
    last = fa2_backward(x._replace(k=x.k[:, 24:], v=x.v[:, 24:]), out, lse)
    joined = {name: torch.cat([gradients[name][:, :24], last[name]], 1) for name in ("dk", "dv")}
    assert_matches(joined, x)


def test_rng_state_repeats_the_dropout(backend):
    x = dense_inputs(backend, 1, 64)
    x = x._replace(v=torch.eye(64).to(x.v)[None, :, None].expand_as(x.v))  # out shows the weights
    torch.manual_seed(0)
    out, lse, _, rng_state = fa2_forward(x, dropout_p=0.5)
    torch.manual_seed(0)
    assert_identical({"out": out}, {"out": fa2.flash_attn_func(*x[:3], 0.5)})
    gradients = fa2_backward(x, out, lse, rng_state, dropout_p=0.5)
    assert_matches(gradients, x._replace(dropout=2.0 * (out != 0).transpose(1, 2)))
    with pytest.raises(ValueError, match="rng_state must be the one"):
        fa2_backward(x, out, lse, dropout_p=0.5)


def test_seqused_k(backend):
    x = packed_inputs(backend, [0, 9], [0, 20])
    forward = fa2_passes._flash_attn_varlen_forward
    out = forward(*x[:3], *fa2_options(x), seqused_k=int32(backend, [7]))[0]
    assert_matches({"out": out}, x._replace(cu_seqlens_k=int32(backend, [0, 7])))


def test_what_cannot_be_honoured_is_named(backend):
    x = dense_inputs(backend, 1, 8)
    out, lse = fa.attention(*x[:3], return_lse=True)
    with pytest.raises(ValueError, match=r"softmax_lse must have shape \(1, 4, 8\)"):
        fa2_backward(x, out, lse.mT)
    with pytest.raises(NotImplementedError, match="return_softmax is not supported with dropout_p"):
        fa2_passes._flash_attn_forward(*x[:3], *fa2_options(x, dropout_p=0.1), True)
    for name in ("k_new", "kv_batch_idx", "leftpad_k", "rotary_cos"):
        with pytest.raises(NotImplementedError, match=name):
            fa3_passes._flash_attn_forward(*x[:3], **{name: x.k})
    with pytest.raises(NotImplementedError, match="sequed_k"):
        fa3_passes._flash_attn_backward(x.dout, *x[:3], out, lse, sequed_k=int32(backend, [3]))
