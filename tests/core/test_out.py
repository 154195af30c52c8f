"""What `out=` must be, and what a plan gets to see of it."""

import pytest
import torch

import fa_core as fa

from .helpers import FakePlan, dense, fp8, int32

SHAPE = (2, 5, 4, 6)


def on_packed(q, k, v, *, out, **options):
    rows = [x.flatten(0, 1) if torch.is_tensor(x) and x.ndim == 4 else x for x in (q, k, v, out)]
    return fa.attention_varlen(*rows[:3], int32(0, 5, 10), int32(0, 7, 14), out=rows[3], **options)


def on_cache(q, k, v, **options):
    return fa.attention_with_kvcache(q, k, v, int32(7, 7), **options)


every_function = pytest.mark.parametrize("call", [fa.attention, on_packed, on_cache, fa.explain])


@every_function
@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        ([], TypeError, "must be a tensor, got list"),
        (torch.empty(SHAPE).half(), TypeError, "must have q's dtype.*got torch.float16"),
        (torch.empty(SHAPE, device="meta"), ValueError, "must be on q's device"),
        (torch.empty(2, 5, 4, 8), ValueError, r"must have the result's shape.*4, 6\), got"),
        (torch.empty(0), ValueError, "must have the result's shape"),
        (torch.empty(2, 5, 1, 6).expand(SHAPE), ValueError, "is written, so it must not be expan"),
        (torch.empty(SHAPE, requires_grad=True), RuntimeError, "is for inference, but it requires"),
    ],
)
def test_a_bad_out(call, out, error, message):
    with pytest.raises(error, match=f"^out {message}"):
        call(*dense(), out=out)


@every_function
@pytest.mark.parametrize("name", ["q", "v", "sinks", "bias"])
def test_gradients_are_refused(call, name):
    tensors = dict(zip("qkv", dense(), strict=True), sinks=torch.ones(4), bias=torch.ones(1))
    tensors[name].requires_grad_()
    with pytest.raises(RuntimeError, match=r"is for inference, but .* requires a gradient"):
        call(**tensors, out=torch.empty(SHAPE))
    with torch.no_grad():
        call(**tensors, out=torch.empty(SHAPE))


@every_function
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float64, torch.int32], ids=str)
def test_a_bad_dtype_beside_an_fp8_q(call, dtype):
    with pytest.raises(TypeError, match=f"^out must be bfloat16, .* got {dtype}"):
        call(*fp8(dense()), out=torch.empty(SHAPE, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_beside_an_fp8_q_it_sets_the_dtype_of_the_problem(spy, dtype):
    tensors = fp8(dense())
    out = fa.attention(*tensors, out=torch.empty(SHAPE, dtype=dtype))
    assert [problem.dtype for problem in spy.problems] == [dtype]
    assert torch.equal(out, fa.attention(*(x.float() for x in tensors)).to(dtype))


def test_under_autocast_it_has_the_dtype_of_the_result():
    tensors, out = dense(), torch.empty(SHAPE, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(fa.attention(*tensors, out=out), fa.attention(*tensors))
        with pytest.raises(TypeError, match=r"out must have q's dtype, torch\.bfloat16"):
            fa.attention(*tensors, out=out.float())


def test_with_dropout():
    tensors, out = dense(), torch.empty(SHAPE)
    torch.manual_seed(1)
    assert fa.attention(*tensors, dropout_p=0.5, out=out) is out
    torch.manual_seed(1)
    assert torch.equal(out, fa.attention(*tensors, dropout_p=0.5))


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_a_plan_never_writes_to_an_out_that_overlaps_an_input(spy, monkeypatch, name, is_prepared):
    written = []

    def forward_into(plan, call, out):
        written.append(out)
        results = plan.forward(call._replace(scale=8**-0.5))
        return results._replace(out=out.copy_(results.out))

    monkeypatch.setattr(FakePlan, "forward_into", forward_into)
    if is_prepared:
        monkeypatch.setattr(FakePlan, "prepare", lambda plan, *_: plan.forward_into)
    tensors = dict(zip("qkv", dense(), strict=True), bias=torch.randn(1, 4, 5, 7))
    expected, given = fa.attention(**tensors, backend="reference"), tensors[name]
    size, before = expected.numel(), 400
    # By where it starts, counted from the input's first element.
    cases = {-size: False, 4 - size: True, 0: True, given.numel() - 4: True, given.numel(): False}
    for start, overlaps in cases.items():
        buffer = torch.zeros(1200)
        tensors[name] = buffer[before:][: given.numel()].view_as(given).copy_(given)
        out = buffer[before + start :][:size].view(SHAPE)
        assert fa.attention(**tensors, out=out) is out
        assert torch.equal(out, expected)
        assert any(x is out for x in written) != overlaps, start


def test_a_graph_that_saved_it_learns_of_the_write():
    out = torch.ones(SHAPE)
    loss = (torch.ones(SHAPE, requires_grad=True) * out).sum()
    fa.attention(*dense(), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_one_dynamic_graph_serves_every_length():
    torch.compiler.reset()
    compiled = torch.compile(fa.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, seq_q in [("default", 5), ("fail_on_recompile", 11)]:
        tensors, out = dense(seq_q, batch=3), torch.empty(3, 4, seq_q, 6).transpose(1, 2)
        with torch.compiler.set_stance(stance):
            assert compiled(*tensors, out=out) is out
        assert torch.equal(out, fa.attention(*tensors))
