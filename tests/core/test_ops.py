import math

import pytest
import torch
from torch.autograd import forward_ad

import fa_core as fa
from fa_core.backend import OPEN_SIDE, Call
from fa_core.ops.attention import attention

from .helpers import FakePlan, dense, int32, packed


def some_call(kind, modified, requires_grad):
    options = {"requires_grad": requires_grad}
    sinks = torch.randn(4, dtype=torch.bfloat16, **options)
    if kind == "plain":
        call = Call(*dense(**options))
    elif kind == "strided":
        qkv = [x.mT.contiguous().mT.requires_grad_(requires_grad) for x in dense(dtype=torch.half)]
        call = Call(*qkv, key_range=torch.randint(0, 7, (2, 5, 2)), sinks=sinks)
    elif kind == "packed":
        bounds = {"cu_seqlens_q": int32(0, 4, 11), "cu_seqlens_k": torch.tensor([0, 9, 14])}
        call = Call(*packed(**options), **bounds, sinks=sinks)
    else:
        call = Call(*dense(seq_k=0, **options), sinks=sinks)
    if modified:
        bias = torch.randn(4, 1, 1, dtype=torch.float64, **options)
        call = call._replace(bias=bias, bias_needs_grad=True, alibi_slopes=torch.rand(4))
        call = call._replace(dropout_p=0.5, dropout_seed=int32(1, 2))
    return call._replace(softcap=4.0, window_left=3, window_right=0, needs_grad=requires_grad)


@pytest.mark.parametrize("modified", [False, True], ids=["", "modified"])
@pytest.mark.parametrize("kind", ["plain", "strided", "packed", "no keys"])
def test_opcheck(kind, modified):
    forward = torch.library.opcheck(attention.forward, tuple(some_call(kind, modified, True)))
    call = some_call(kind, modified, False)
    out, lse, _, _ = attention.forward(*call)
    dlse = None if kind == "plain" else torch.randn_like(lse)
    arguments = (out, lse, None, torch.randn_like(out), dlse, *call)
    backward = torch.library.opcheck(attention.backward, arguments)
    assert {*forward.values(), *backward.values()} == {"SUCCESS"}


@pytest.mark.parametrize("traced_for_training", [False, True])
def test_the_backward_gets_the_statistics_of_a_forward(spy, monkeypatch, traced_for_training):
    forward = FakePlan.forward

    def with_statistics(plan, call):
        results = forward(plan, call)
        return results._replace(statistics=torch.full((*results.lse.shape, 2), 7.0))

    monkeypatch.setattr(FakePlan, "forward", with_statistics)
    call = Call(*dense(requires_grad=True), bias=torch.zeros(7), needs_grad=traced_for_training)
    attention.forward(*call)[0].sum().backward()
    assert (spy.backwards[0].results.statistics == 7).all()
    assert len(spy.forwards) == (1 if traced_for_training else 2)


@pytest.mark.parametrize(
    ("options", "sides"),
    [
        ({}, (OPEN_SIDE, OPEN_SIDE)),
        ({"causal": True}, (OPEN_SIDE, 0)),
        ({"causal": True, "window": (3, 9)}, (3, 0)),
        ({"window": (-1, 0)}, (OPEN_SIDE, 0)),
        ({"window": (2**70, None)}, (OPEN_SIDE, OPEN_SIDE)),
    ],
)
def test_a_plan_gets_the_window_as_two_bounded_sides(spy, options, sides):
    fa.attention(*dense(), **options)
    assert (spy.forwards[0].window_left, spy.forwards[0].window_right) == sides


def test_a_plan_gets_contiguous_int32_that_saturates(spy):
    strided = int32(0, -1, 5, -1, 14)[::2]
    key_range = torch.tensor([-(2**32), 2**32]).expand(12, 2)
    sinks = torch.randn(8, dtype=torch.float64)[::2].requires_grad_()
    inputs = (*packed(), torch.tensor([0, 5, 2**32]), strided)
    fa.attention_varlen(*inputs, key_range=key_range, sinks=sinks).sum().backward()
    for call in (spy.forwards[0], spy.backwards[0].call):
        assert call.cu_seqlens_q.tolist() == [0, 5, 2**31 - 1]
        assert call.key_range[0].tolist() == [-(2**31), 2**31 - 1]
        for indices in (call.cu_seqlens_q, call.cu_seqlens_k, call.key_range):
            assert indices.dtype == torch.int32 and indices.is_contiguous()
        assert call.sinks.dtype == torch.float32 and call.sinks.is_contiguous()
        assert call.scale == 8**-0.5


def test_hints_are_never_read():
    inputs = (*packed(), int32(0, 12), int32(0, 14))
    unreadable = torch.empty((), dtype=torch.int32, device="meta")
    hinted = fa.attention_varlen(*inputs, max_seqlen_q=1, max_seqlen_k=unreadable)
    assert torch.equal(hinted, fa.attention_varlen(*inputs))


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"seq_q": 0}, {"seq_k": 0}, {"heads": 0}])
def test_an_empty_call_reaches_no_plan(spy, sizes):
    q, k, v = dense(**sizes, requires_grad=True)
    out, lse = fa.attention(q, k, v, return_lse=True)
    out.sum().backward()
    assert out.shape == (*q.shape[:-1], 6) and not out.any()
    assert lse.mT.shape == q.shape[:-1] and lse.isneginf().all()
    assert not any(x.grad.any() for x in (q, k, v))
    assert not spy.forwards and not spy.backwards


@pytest.mark.parametrize(
    ("total_k", "cu_seqlens_q", "inside"),
    [(0, (2, 7, 3), range(2, 7)), (3, (2, 7, 3), range(2, 7)), (3, (4,), range(0))],
)
def test_without_keys_only_rows_in_a_sequence_have_a_sink(total_k, cu_seqlens_q, inside):
    sinks = torch.tensor([1.0, -2.0, -math.inf, 0.0], requires_grad=True)
    lengths = int32(*cu_seqlens_q)
    _, lse = fa.attention_varlen(
        *packed(12, total_k), lengths, lengths * 0, sinks=sinks, return_lse=True
    )
    expected = torch.full((4, 12), -math.inf)
    expected[:, list(inside)] = sinks.detach()[:, None]
    assert torch.equal(lse, expected)
    lse.backward(torch.where(expected.isfinite(), 1, math.nan))
    assert sinks.grad.tolist() == [len(inside), len(inside), 0, len(inside)]


def test_an_unused_lse_has_no_gradient_tensor(spy):
    out, _ = fa.attention(*dense(requires_grad=True), return_lse=True)
    out.sum().backward()
    assert spy.backwards[0].dlse is None
    assert not any(spy.backwards[0].dout.stride())


def test_double_backward_is_refused():
    q, k, v = dense(requires_grad=True)
    (dq,) = torch.autograd.grad(fa.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        (dq.square().sum() + q.sum()).backward()


def test_forward_mode_fails_rather_than_drop_the_tangent():
    q, k, v = dense()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        fa.attention(forward_ad.make_dual(q, torch.ones_like(q)), k, v)


def test_vmap_keeps_the_gradient():
    q, k, v = dense(requires_grad=True)
    mapped = torch.vmap(lambda *x: fa.attention(*(t[None] for t in x))[0])(q, k, v)
    torch.testing.assert_close(
        torch.autograd.grad(mapped.sum(), q), torch.autograd.grad(fa.attention(q, k, v).sum(), q)
    )


def test_meta_tensors_give_shapes():
    q, k, v = packed(device="meta", dtype=torch.bfloat16, requires_grad=True)
    lengths = int32(0, 12).to("meta")
    out, lse = fa.attention_varlen(q, k, v, lengths, lengths, return_lse=True)
    out.sum().backward()
    assert (out.shape, lse.shape, lse.dtype) == ((12, 4, 6), (4, 12), torch.float32)
    assert v.grad.shape == v.shape
