"""A repeated call with gradients runs prepared passes, which nobody may notice."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fa_core as fa
from fa_core.backend.call import FIELDS

from .helpers import FakePlan, dense, int32, packed
from .test_fast_path import PassingMode, misaligned, strided


@pytest.fixture(autouse=True)
def prepared(spy, monkeypatch):
    """The passes that the plan prepares. It keeps their options, as a real plan does."""
    passes = []

    def prepare_training(plan, first):
        options = {x.name: first[x.position] for x in FIELDS if not x.is_tensor}
        passes.append("forward")
        return lambda call, out: plan.forward(call._replace(**options))

    monkeypatch.setattr(FakePlan, "prepare_training", prepare_training)
    monkeypatch.setattr(
        FakePlan, "prepare_backward", lambda plan, *_: passes.append("backward") or plan.backward
    )
    return passes


def attend(q, k, v, sinks):
    return fa.attention(q, k, v, sinks=sinks, causal=True, return_lse=True)


def leaves():
    return (*dense(requires_grad=True), torch.randn(4, requires_grad=True))


def gradients(results, tensors, used=(0, 1)):
    return torch.autograd.grad(sum(results[x].square().sum() for x in used), tensors)


def on_the_long_way(tensors, used=(0, 1)):
    with PassingMode():
        return gradients(attend(*tensors), tensors, used)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["out", "lse", "both"])
def test_each_pass_is_prepared_once_and_reads_its_own_tensors(prepared, used):
    for _ in range(3):
        tensors = leaves()
        found = gradients(attend(*tensors), tensors, used)
        torch.testing.assert_close(found, on_the_long_way(tensors, used))
    assert prepared == ["forward", "backward"]


@pytest.mark.parametrize("layout", [misaligned, strided])
def test_saved_tensors_that_come_back_in_another_layout_are_prepared_anew(prepared, layout):
    tensors = leaves()
    expected = gradients(attend(*tensors), tensors)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, layout):
        results = attend(*tensors)
    torch.testing.assert_close(gradients(results, tensors), expected)
    assert prepared == ["forward", "backward", "backward"]


def test_a_checkpoint_may_take_the_long_way_the_second_time():
    tensors = leaves()
    results = checkpoint(attend, *tensors, use_reentrant=False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = gradients(results, tensors)
    torch.testing.assert_close(found, on_the_long_way(tensors))
    assert {"fa_core::attend", "fa_core::attend_backward"} <= {x.name for x in profile.events()}


def test_a_changed_input_and_a_double_backward_are_refused():
    q, *others = leaves()
    gradients(attend(q, *others), q)
    (dq,) = torch.autograd.grad(attend(q, *others)[0].sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        dq.sum().backward()
    results = attend(q, *others)
    q.detach().neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(results, q)


def test_the_input_check_applies_to_a_repeat(monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    arguments = (*(x.requires_grad_() for x in packed()), int32(0, 5, 99), int32(0, 5, 12))
    fa.attention_varlen(*arguments)
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    with pytest.raises(ValueError, match="must not run past"):
        fa.attention_varlen(*arguments)


def test_a_bias_is_never_prepared_and_gets_its_gradient_every_time(prepared):
    for _ in range(2):
        bias = torch.zeros(1, requires_grad=True)
        fa.attention(*dense(), bias=bias).sum().backward()
        assert bias.grad is not None
    assert not prepared


def test_no_tensor_is_kept(spy):
    tensors = leaves()
    gradients(attend(*tensors), tensors)
    watched = list(map(weakref.ref, tensors))
    del tensors, spy.forwards[:], spy.backwards[:]
    gc.collect()
    assert not any(x() is not None for x in watched)
