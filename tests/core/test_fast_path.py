"""Plain eager calls without gradients go round the dispatcher, which nobody may notice."""

import gc
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fa_core as fa
from fa_core.api import checks
from fa_core.ops import fast_path

from .helpers import dense


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(fast_path, "_known", {})


def test_a_repeated_call_is_checked_once_and_reads_its_own_tensors(monkeypatch):
    checked, check = [], checks.checked
    monkeypatch.setattr(checks, "checked", lambda call: checked.append(1) or check(call))
    calls = [dense() for _ in range(3)]
    outs = [fa.attention(*tensors, causal=True) for tensors in calls]
    assert len(checked) == 1
    for out, (q, k, v) in zip(outs, calls, strict=True):
        assert torch.equal(out, fa.attention(q.requires_grad_(), k, v, causal=True))


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": [1, 0]}, {"scale": 2.0}, {"softcap": 0.5}], ids=str
)
def test_other_options_are_not_a_repeat(options):
    q, k, v = dense()
    fa.attention(q, k, v)
    out = fa.attention(q, k, v, **options)
    assert torch.equal(out, fa.attention(q.requires_grad_(), k, v, **options))


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"causal": 0}, "causal must be True or False"),
        ({"dropout_p": False}, "dropout_p must be a number"),
        ({"backend": ["reference"]}, "backend must be a string"),
        ({"k": dense(dtype=torch.float64)[1]}, "k must have q's dtype"),
        ({"v": dense(device="meta")[2]}, "v must be on q's device"),
    ],
)
def test_bad_input_is_refused_after_a_good_call(change, error):
    good = dict(zip("qkv", dense(), strict=True))
    fa.attention(**good)
    with pytest.raises((TypeError, ValueError), match=error):
        fa.attention(**good | change)


@pytest.mark.parametrize("base", [TorchDispatchMode, TorchFunctionMode])
def test_modes_see_the_op(base):
    seen = []

    def record(self, function, types, args=(), kwargs=None):
        seen.append(str(function))
        return function(*args, **kwargs or {})

    method = "__torch_dispatch__" if base is TorchDispatchMode else "__torch_function__"
    tensors = dense()
    fa.attention(*tensors)
    with type("Recorder", (base,), {method: record})():
        fa.attention(*tensors)
    assert "fa_core.attend.default" in seen


def test_the_profiler_sees_the_op():
    tensors = dense()
    fa.attention(*tensors)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fa.attention(*tensors)
    assert "fa_core::attend" in {event.name for event in profile.events()}


def test_autocast_applies_to_a_repeat():
    tensors = dense()
    assert fa.attention(*tensors).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert fa.attention(*tensors).dtype == torch.bfloat16


def test_memory_of_calls_is_bounded_and_holds_no_tensor(monkeypatch):
    monkeypatch.setattr(fast_path, "_MOST_KNOWN", 4)
    for keys in range(1, 10):
        q, k, v = dense(seq_k=keys)
        fa.attention(q, k, v)
        assert 0 < len(fast_path._known) <= 4
    watched = weakref.ref(k)
    del k
    gc.collect()
    assert watched() is None
