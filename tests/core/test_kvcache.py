"""The host side of `attention_with_kvcache`. Its numbers are tested in tests/conformance."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode

import fa_core as fa
from fa_core.backend import OPEN_SIDE, Problem

from .helpers import cache_call, int32

PAGED = {"page_table": int32(1, 0).view(2, 1)}
PACKED = {
    "q": torch.zeros(3, 4, 8),
    "k": torch.zeros(3, 2, 8),
    "v": torch.zeros(3, 2, 6),
    "cu_seqlens_q": int32(0, 1, 3),
}


def attend(**changes):
    return fa.attention_with_kvcache(**cache_call() | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.zeros(2, 4, 8)}, ValueError, "q must have 4 dimensions"),
        ({"q": torch.zeros(2, 1, 4, 8).int()}, TypeError, "q must have a floating"),
        ({"q": torch.zeros(2, 1, 3, 8)}, ValueError, "k_cache must .* divides q's 3, got 2"),
        ({"k_cache": None}, TypeError, "k_cache must be a tensor"),
        ({"k_cache": torch.zeros(2, 9, 2, 8).half()}, TypeError, "k_cache .* got torch.float16"),
        ({"k_cache": torch.zeros(2, 9, 2, 7)}, ValueError, "k_cache must have q's head dim, 8"),
        ({"v_cache": torch.zeros(2, 8, 2, 6)}, ValueError, "v_cache must have k_cache's shape"),
        ({"v_cache": torch.zeros(2, 9, 2, 6, device="meta")}, ValueError, "v_cache must be on"),
        ({"v_cache": torch.zeros(9, 2, 6).expand(2, -1, -1, -1)}, ValueError, "not be expanded"),
        ({"k_cache": torch.zeros(18, 2, 8), **PAGED}, ValueError, r"\(pages, page_size, "),
        ({"cache_seqlens": 3}, TypeError, "cache_seqlens must be a tensor, got int"),
        ({"cache_seqlens": torch.zeros(2)}, TypeError, "cache_seqlens must have an integer"),
        ({"cache_seqlens": int32(1, 2, 3)}, ValueError, r"cache_seqlens must have shape \(2,\)"),
        ({"q": torch.zeros(1, 1, 4, 8), "cache_seqlens": int32(1)}, ValueError, "unless page_t"),
        ({"page_table": int32(0, 1)}, ValueError, r"page_table must have shape \(2, "),
        ({"page_table": torch.zeros(2, 1)}, TypeError, "page_table must have an integer"),
        ({"k": None}, ValueError, "k must be given with v"),
        ({"v": None}, ValueError, "v must be given with k"),
        ({"k": torch.zeros(2, 1, 4, 8)}, ValueError, r"k must have shape \(2, 1, 2, 8\)"),
        ({"v": torch.zeros(2, 2, 2, 6)}, ValueError, r"v must have shape \(2, 1, 2, 6\)"),
        ({"v": torch.zeros(2, 1, 2, 6).double()}, TypeError, "v must have q's dtype"),
        ({"cu_seqlens_q": int32(0, 1, 2)}, ValueError, "q must have 3 dimensions"),
        (PACKED | {"cu_seqlens_q": int32()}, ValueError, "cu_seqlens_q must have shape"),
        (PACKED | {"k": torch.zeros(2, 2, 8)}, ValueError, r"k must have shape \(3, 2, 8\)"),
        ({"num_splits": 0}, ValueError, "num_splits must be at least 1"),
        ({"num_splits": 2.0}, TypeError, "num_splits must be an integer"),
        ({"key_range": int32(0, 1)}, ValueError, "key_range must have shape"),
        ({"softcap": -1}, ValueError, "softcap must be positive"),
    ],
)
def test_a_wrong_call_names_the_argument(changes, error, message):
    with pytest.raises(error, match=message):
        attend(**changes)


@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache", "k", "v", "sinks"])
def test_a_gradient_is_refused(name):
    call = cache_call() | {"sinks": torch.zeros(4)}
    call[name].requires_grad_()
    with pytest.raises(RuntimeError, match=f"for inference, but {name} requires a gradient"):
        fa.attention_with_kvcache(**call)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not fa.attention_with_kvcache(**call).requires_grad


def test_a_graph_that_saved_the_cache_notices_the_append():
    call = cache_call()
    loss = (call["k_cache"] * torch.ones((), requires_grad=True)).sum()
    fa.attention_with_kvcache(**call)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autocast_casts_all_but_the_caches():
    call, expected = cache_call(), cache_call(torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        with pytest.raises(TypeError, match="never cast"):
            fa.attention_with_kvcache(**call)
        call |= {name: call[name].bfloat16() for name in ("k_cache", "v_cache")}
        out = fa.attention_with_kvcache(**call)
    assert torch.equal(out, fa.attention_with_kvcache(**expected))
    assert torch.equal(call["k_cache"], expected["k_cache"])


def test_what_a_plan_gets(spy):
    given = cache_call() | {"cache_seqlens": torch.tensor([2**40, 1])}
    table = torch.tensor([[1, 7], [0, 7]])[:, :1]
    sinks = torch.zeros(4, dtype=torch.float16)
    fa.attention_with_kvcache(**given, page_table=table, sinks=sinks, causal=True, num_splits=2**40)
    switches = {"window": True, "sinks": True, "kv_cache": True, "paged": True}
    assert spy.problems == [Problem.of(torch.float32, 8, 6, **switches)]
    (call,) = spy.forwards
    assert call.k is given["k_cache"] and call.v is given["v_cache"]
    assert call.cache_seqlens.tolist() == [2**31 - 1, 1]
    assert call.page_table.dtype == torch.int32 and call.page_table.is_contiguous()
    assert call.sinks.dtype == torch.float32
    assert (call.scale, call.softcap, call.num_splits) == (8**-0.5, 0, OPEN_SIDE)
    assert (call.window_left, call.window_right) == (OPEN_SIDE, 0)


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        (PACKED, "packed"),
        ({"key_range": int32(0, 9).expand(2, 1, 2)}, "key_range"),
        ({"softcap": 3.0}, "softcap"),
        ({"deterministic": True}, "deterministic"),
    ],
)
def test_each_option_sets_its_field_of_the_problem(spy, changes, field):
    attend(**changes)
    assert spy.problems == [Problem.of(torch.float32, 8, 6, kv_cache=True, **{field: True})]


def test_a_plan_gets_neither_empty_queries_nor_empty_rows_to_append(spy):
    attend(k=torch.zeros(2, 0, 2, 8), v=torch.zeros(2, 0, 2, 6))
    assert attend(q=torch.zeros(2, 0, 4, 8)).shape == (2, 0, 4, 6)
    assert attend(**PACKED | {"q": torch.zeros(3, 0, 8)}).shape == (3, 0, 6)
    assert [call.new_k is None for call in spy.forwards] == [True, False, False]
    assert all(call.q.numel() for call in spy.forwards)


@pytest.mark.parametrize("shape", [(0, 9), (2, 0)], ids=["no pages", "no rows"])
def test_a_pool_without_slots_reaches_no_plan(spy, shape):
    caches = {"k_cache": torch.zeros(*shape, 2, 8), "v_cache": torch.zeros(*shape, 2, 6)}
    out, lse = attend(**caches, **PAGED, return_lse=True)
    assert not out.any() and lse.isneginf().all() and not spy.forwards


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": int32(3, -1)}, r"negative, but cache_seqlens\[1\] is -1"),
        ({"cache_seqlens": int32(9, 0)}, r"capacity of 9, but cache_seqlens\[0\] is 9 and 1 "),
        (PACKED | {"cache_seqlens": int32(8, 8)}, r"cache_seqlens\[1\] is 8 and 2 "),
        (PACKED | {"cu_seqlens_q": int32(0, 1, 4)}, "cu_seqlens_q must not run past"),
        ({"page_table": int32(0, 2).view(2, 1)}, r"page_table\[1, 0\] is 2"),
        (
            {"page_table": int32(1, 1).view(2, 1), "cache_seqlens": int32(4, 4)},
            "sequences 0 and 1 both write row 4 of page 1",
        ),
    ],
)
def test_the_optional_check_names_the_fault_before_any_write(monkeypatch, changes, message):
    call = cache_call() | changes
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    with pytest.raises(ValueError, match=message):
        fa.attention_with_kvcache(**call)
    assert torch.equal(call["k_cache"], cache_call()["k_cache"])


def test_the_optional_check_accepts_a_full_cache_and_unused_entries(monkeypatch):
    changes = {"cache_seqlens": int32(8, 8), "page_table": int32(1, -1, 0, 99).view(2, 2)}
    expected = attend(**changes)
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    assert torch.equal(attend(**changes), expected)
    assert attend(cache_seqlens=int32(8, 8)).isfinite().all()


def test_explain(spy):
    q, k_cache, v_cache, lengths, *_ = cache_call().values()
    explanation = fa.explain(q, k_cache, v_cache, cache_seqlens=lengths, **PAGED)
    assert (explanation.backend, explanation.plan) == ("spy", "a fake cache plan")
    assert spy.problems[0].has("paged") and not spy.forwards
    with pytest.raises(ValueError, match="cache_seqlens must be given"):
        fa.explain(q, k_cache, v_cache, **PAGED)


def test_fake_tensors_give_shapes():
    with FakeTensorMode() as mode:
        call = {name: mode.from_tensor(x) for name, x in (cache_call() | PACKED).items()}
        out, lse = fa.attention_with_kvcache(**call, return_lse=True)
    assert (out.shape, lse.shape) == ((3, 4, 6), (4, 3))


def two_tensors(step, k_cache, v_cache):
    return fa.attention_with_kvcache(k_cache=k_cache, v_cache=v_cache, **step)


def layers_of_one_pool(step, pool):
    for layer in pool:
        step = step | {"q": two_tensors(step, layer[0], layer[1])}
    return step["q"]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(two_tensors, [(2, 997, 2, 8)] * 2), (layers_of_one_pool, [(2, 2, 2, 997, 2, 8)])],
)
def test_inductor_updates_the_cache_in_place(spy, function, shapes):
    step = cache_call()
    step = {"q": step["q"], "k": step["k"], "v": -step["k"], "cache_seqlens": int32(900, 3)}
    caches = [torch.randn(shape) for shape in shapes]
    eager = [x.clone() for x in caches]
    torch.compiler.reset()
    out, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), step, *caches)

    storages = {x.untyped_storage().data_ptr() for x in caches}
    assert {x.untyped_storage().data_ptr() for c in spy.forwards for x in c[1:3]} == storages
    # The graph is the ops alone: it has no buffer and no kernel of its own.
    assert "append_and_attend" in code
    assert not re.search(r"empty_strided_cpu\(|cpp_fused|\.copy_\(|clone", code)
    torch.testing.assert_close((out, caches), (function(step, *eager), eager), rtol=0, atol=0)
