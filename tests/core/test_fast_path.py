"""Plain eager calls without gradients go round the dispatcher, which nobody may notice."""

import gc
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fa_core as fa
from fa_core.api import checks
from fa_core.backend import Plan, repeats
from fa_core.backend.call import FIELDS, tensors_of
from fa_core.ops import fast_path

from .helpers import FakePlan, cache_call, dense, fp8, int32, packed


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(fast_path, "_known", repeats.Repeats())


def test_a_repeated_call_is_checked_once_and_reads_its_own_tensors(monkeypatch):
    checked, check = [], checks.checked
    monkeypatch.setattr(checks, "checked", lambda *given: checked.append(1) or check(*given))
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


def test_dropout_is_drawn_anew_every_time():
    tensors = dense()
    first, second = (fa.attention(*tensors, dropout_p=0.5) for _ in range(2))
    assert not torch.equal(first, second)


def test_a_repeat_with_a_block_mask_reads_its_own(prepared):
    q, k, v = dense()
    for _ in range(3):
        mask = fa.block_mask(torch.rand(1, 1, q.shape[1], k.shape[1]) < 0.5)
        with PassingMode():
            expected = fa.attention(q, k, v, mask=mask)
        assert torch.equal(fa.attention(q, k, v, mask=mask), expected)
    assert len(prepared) == 1


def test_autocast_applies_to_a_repeat():
    tensors = dense()
    assert fa.attention(*tensors).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert fa.attention(*tensors).dtype == torch.bfloat16


def test_memory_of_calls_is_bounded_and_holds_no_tensor(monkeypatch):
    monkeypatch.setattr(repeats, "_MOST_KNOWN", 4)
    for keys in range(1, 10):
        q, k, v = dense(seq_k=keys)
        fa.attention(q, k, v)
        assert 0 < len(fast_path._known) <= 4
    watched = weakref.ref(k)
    del k
    gc.collect()
    assert watched() is None


@pytest.fixture
def prepared(spy, monkeypatch):
    """The calls that the plan prepares for. It keeps their options, as a real plan does."""
    calls = []

    def prepare(plan, first, out):
        def forward(call, out):
            call = first._replace(**{x.name: call[x.position] for x in FIELDS if x.is_tensor})
            return plan.forward(call) if out is None else Plan.forward_into(plan, call, out)

        calls.append(first)
        return forward

    monkeypatch.setattr(FakePlan, "prepare", prepare)
    return calls


def serving_step():
    """With every tensor that a plan reads in place."""
    q, k, v = packed(3, 3)
    k_cache, v_cache = fp8(dense(seq_k=4, batch=5)[1:])
    return {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "k": k,
        "v": v,
        "cache_seqlens": int32(5, 2),
        "cu_seqlens_q": int32(0, 1, 3),
        "page_table": torch.randperm(4).int().view(2, 2),
        "sinks": torch.randn(4),
        "key_range": int32(1, 7).repeat(3, 1),
        "k_scale": torch.rand(2, 2) + 1,
        "v_scale": torch.rand(2) + 1,
        "out": torch.empty(3, 4, 6),
    }


def assert_as_on_the_long_way(step):
    copy = {name: x.clone() if torch.is_tensor(x) else x for name, x in step.items()}
    with PassingMode():
        expected = fa.attention_with_kvcache(**copy, return_lse=True)
    results = fa.attention_with_kvcache(**step, return_lse=True)
    assert results[0] is step["out"]
    torch.testing.assert_close(results, expected)
    for name in ("k_cache", "v_cache"):
        assert torch.equal(step[name].float(), copy[name].float())


class PassingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def test_a_repeated_step_is_prepared_once_and_reads_its_own_tensors(prepared):
    for _ in range(3):
        assert_as_on_the_long_way(serving_step())
    assert len(prepared) == 1


def test_a_repeated_step_hands_the_plan_the_call_that_it_would_have_made(spy, monkeypatch):
    calls, options = [], {"causal": True, "scale": 2.0, "softcap": 3.0, "num_splits": 4}
    monkeypatch.setattr(
        FakePlan, "prepare", lambda *_: lambda call, out: calls.append(call) or (out, None)
    )
    step = serving_step() | options | {"sm_margin": 5, "v_scale": 6.0}
    for _ in range(2):
        fa.attention_with_kvcache(**step)
    assert all(x is y or (type(x), x) == (type(y), y) for x, y in zip(*calls, strict=True))


def test_the_global_switch_for_determinism_applies_to_a_repeated_step(spy, prepared, request):
    fa.attention_with_kvcache(**cache_call())
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    fa.attention_with_kvcache(**cache_call())
    assert [call.deterministic for call in spy.forwards] == [False, True]


def test_a_repeated_packed_call_is_prepared_once_and_reads_its_own_boundaries(prepared):
    for bounds in (int32(0, 5, 12), int32(0, 9, 11)):
        arguments = (*packed(), bounds, bounds)
        out = fa.attention_varlen(*arguments)
        with PassingMode():
            assert torch.equal(out, fa.attention_varlen(*arguments))
    assert len(prepared) == 1


@pytest.mark.parametrize(
    "change",
    [
        *({"causal": True}, {"window": (1, 0)}, {"scale": 2.0}, {"softcap": 0.5}),
        *({"k_scale": 0.5}, {"v_scale": None}, {"num_splits": 2}, {"deterministic": True}),
        *({"sinks": None}, {"key_range": None}, {"k": None, "v": None}),
    ],
    ids=str,
)
def test_a_step_with_other_options_is_prepared_anew(prepared, change):
    assert_as_on_the_long_way(serving_step())
    assert_as_on_the_long_way(serving_step() | change)
    assert len(prepared) == 2


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def strided(x):
    return x.new_empty(*x.shape, 2)[..., 0].copy_(x)


@pytest.mark.parametrize("layout", [misaligned, strided])
@pytest.mark.parametrize("name", serving_step())
def test_another_layout_of_any_tensor_is_no_repeat(prepared, name, layout):
    step = serving_step()
    assert_as_on_the_long_way(step)
    assert_as_on_the_long_way(step | {name: layout(step[name])})
    assert len(fast_path._known) == 2


@pytest.mark.parametrize("name", ["cache_seqlens", "page_table", "cu_seqlens_q", "key_range"])
def test_indices_that_need_converting_are_converted_on_every_repeat(spy, prepared, name):
    for _ in range(2):
        step = serving_step()
        assert_as_on_the_long_way(step | {name: step[name].long()})
    given = [x for call in spy.forwards for x in tensors_of(call) if x is not None]
    assert torch.int64 not in {x.dtype for x in given} and not prepared


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"k_scale": torch.ones(3)}, "k_scale must have shape"),
        ({"k_scale": torch.ones(2, 2).double()}, "k_scale must have dtype"),
        ({"k_scale": torch.ones(2, 2, requires_grad=True)}, "k_scale requires one"),
        ({"q_scale": 1.0}, "q_scale is only for"),
        ({"q": torch.ones(3, 4, 8, requires_grad=True)}, "q requires"),
        ({"out": torch.empty(3, 4, 6, requires_grad=True)}, "out is for inference"),
        ({"out": torch.empty(6).expand(3, 4, 6)}, "must not be expanded"),
        ({"causal": 0}, "causal must be True or False"),
        ({"sm_margin": False}, "sm_margin must be an integer"),
        ({"v": None}, "v must be given with k"),
        ({"cache_seqlens": torch.zeros(2)}, "cache_seqlens must have an integer dtype"),
        ({"k_cache": fp8(dense(seq_k=4, batch=1))[1].expand(5, -1, -1, -1)}, "updated in place"),
    ],
)
def test_a_bad_step_is_refused_every_time_after_a_good_one(prepared, change, error):
    fa.attention_with_kvcache(**serving_step())
    for _ in range(2):
        with pytest.raises((TypeError, ValueError, RuntimeError), match=error):
            fa.attention_with_kvcache(**serving_step() | change)


def test_a_call_that_passed_without_gradients_is_no_repeat_with_them(prepared):
    q, k, v = dense(requires_grad=True)
    with torch.no_grad():
        fa.attention(q, k, v)
    assert fa.attention(q, k, v).requires_grad


def test_one_function_s_checks_do_not_count_for_another(prepared):
    tensors = dense()
    fa.attention(*tensors)
    with pytest.raises(ValueError, match="q must have 3 dimensions"):
        fa.attention_varlen(*tensors, None, None)
    with pytest.raises(TypeError, match="cache_seqlens must be a tensor"):
        fa.attention_with_kvcache(*tensors, None)


def test_the_input_check_applies_to_a_repeat(prepared, monkeypatch):
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    step = serving_step() | {"cache_seqlens": int32(5, 99)}
    fa.attention_with_kvcache(**step)
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    with pytest.raises(ValueError, match="must fit the capacity"):
        fa.attention_with_kvcache(**step)


def test_the_dtype_of_autocast_applies_to_a_repeat(prepared):
    tensors = dense(dtype=torch.bfloat16)
    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
        with torch.autocast("cpu", dtype):
            assert fa.attention(*tensors).dtype == dtype


def test_autocast_applies_to_a_repeated_step(prepared):
    fa.attention_with_kvcache(**cache_call())
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(TypeError, match="never cast"):
        fa.attention_with_kvcache(**cache_call())


def test_the_global_switch_for_determinism_applies_to_a_repeat(spy, prepared, request):
    tensors = dense()
    fa.attention(*tensors)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    fa.attention(*tensors)
    assert [call.deterministic for call in spy.forwards] == [False, True]


@pytest.mark.parametrize("name", ["out", "k_cache", "v_cache"])
def test_autograd_learns_of_a_write_through_pointers(spy, monkeypatch, name):
    monkeypatch.setattr(FakePlan, "prepare", lambda *_: lambda call, out: (out, None))
    for _ in range(2):
        step = serving_step()
        version = step[name]._version
        fa.attention_with_kvcache(**step)
        assert step[name]._version > version


def test_a_repeat_in_inference_mode(prepared):
    with torch.inference_mode():
        for _ in range(2):
            assert_as_on_the_long_way(serving_step())
    assert len(prepared) == 1


def test_a_plan_of_version_1_is_bound_for_plain_calls_only(spy, monkeypatch):
    runs = []

    def bind(plan, call):
        return lambda q, k, v: runs.append(1) or plan.forward(call._replace(q=q, k=k, v=v))[:2]

    monkeypatch.setattr(FakePlan, "bind", bind)
    for options in ({}, {}, {"sinks": torch.ones(4)}, {"out": torch.empty(2, 5, 4, 6)}):
        tensors = dense()
        out = fa.attention(*tensors, **options).clone()
        assert torch.equal(out, fa.attention(*tensors, **options, backend="reference"))
    assert len(runs) == 2


def test_a_latent_step_is_prepared_too_and_reads_its_own_cache(prepared):
    for _ in range(3):
        q, k, _ = dense()
        cache, lengths, new = k.clone(), torch.tensor([2, 5], dtype=torch.int32), k[:, :1]
        out = fa.attention_with_kvcache(q, cache, None, lengths, k=new, dim_v=3)
        with PassingMode():
            expected = fa.attention_with_kvcache(q, k, None, lengths, k=new.clone(), dim_v=3)
        assert torch.equal(out, expected) and torch.equal(cache, k)
    assert len(prepared) == 1
