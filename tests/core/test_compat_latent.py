"""`qv`, `q_v` and `gather_kv_indices`, against the formula that their originals give."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from fa_core.compat import fa3, fa3_passes, fa4, vllm
from fa_core.ops import operands

from .helpers import int32

DIM, DIM_V, HEADS, ROWS, KEYS = 16, 24, 4, 3, 8
LAYOUTS = ["v first", "k first", "apart"]
layouts = pytest.mark.parametrize("layout", LAYOUTS)
CU_Q, CU_K = int32(0, ROWS, 2 * ROWS), int32(0, KEYS, 2 * KEYS)


def queries(dim_v=DIM_V):
    return torch.randn(2, ROWS, HEADS, DIM), torch.randn(2, ROWS, HEADS, dim_v)


def sliced(pool, layout):
    """k and v of one head, as an engine cuts them from its cache."""
    if layout == "k first":
        k, v = pool[..., :DIM], pool[..., DIM:]
    else:
        k, v = pool[..., DIM_V:], pool[..., :DIM_V]
    k = k.clone() if layout == "apart" else k
    return k.unsqueeze(-2), v.unsqueeze(-2)


def new_pool(*shape):
    return torch.randn(*shape or (2, KEYS), DIM + DIM_V)


def formula(q, k, v, qv, lengths=(KEYS, KEYS), scale=(DIM + DIM_V) ** -0.5, chosen=None):
    """Causal `out`, and `lse` as (batch, heads, rows)."""
    scores = qv.transpose(1, 2) @ v.permute(0, 2, 3, 1)
    if q is not None:
        scores = scores + q.transpose(1, 2) @ k.permute(0, 2, 3, 1)
    last_keys = torch.tensor(lengths)[:, None] + torch.arange(-ROWS, 0)
    visible = torch.arange(v.shape[1]) <= last_keys[..., None]
    if chosen is not None:
        visible &= (chosen[..., None] == torch.arange(v.shape[1])).any(-2)
    scores = (scale * scores).masked_fill(~visible[:, None], -torch.inf)
    return (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2), scores.logsumexp(-1)


def flat(*tensors):
    return [x.flatten(0, 1) for x in tensors]


def as_packed(out, lse):
    return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)


def chosen_keys():
    """Key 0, which every row sees, then others of which some are ahead, and two that are none."""
    others = torch.rand(2, ROWS, KEYS - 1).argsort(-1)[..., :3] + 1
    return torch.cat([int32(0, -1, KEYS).expand(2, ROWS, 3), others.int()], -1)


@pytest.fixture
def reads(monkeypatch):
    """Where the keys of each call that reached a plan lay, and its `dim_v`."""
    seen, for_plan = [], operands.for_plan

    def recording(call):
        seen.append(SimpleNamespace(keys=call.k.data_ptr(), dim_v=call.dim_v))
        return for_plan(call)

    monkeypatch.setattr(operands, "for_plan", recording)
    return seen


def assert_read_in_place(read, pool, layout):
    assert (read.keys == pool.data_ptr()) == (layout != "apart")
    assert read.dim_v == (0 if layout == "k first" else DIM_V)


@layouts
def test_dense_and_packed_calls(layout, reads):
    (q, qv), pool = queries(), new_pool()
    k, v = sliced(pool, layout)
    out, lse = formula(q, k, v, qv)
    ours = fa3.flash_attn_func(q, k, v, None, True, qv, return_attn_probs=True)
    assert_close(ours, (out, lse))
    assert_close(fa4.flash_attn_func(q, k, v, qv, causal=True, return_lse=True), (out, lse.mT))

    (out, lse), (q, k, v, qv) = as_packed(out, lse), flat(q, k, v, qv)
    lengths, options = (CU_Q, CU_K, ROWS, KEYS), {"causal": True, "qv": qv}
    ours = fa3.flash_attn_varlen_func(q, k, v, *lengths, **options, return_attn_probs=True)
    assert_close(ours, (out, lse))
    ours = fa4.flash_attn_varlen_func(q, k, v, qv, *lengths, causal=True, return_lse=True)
    assert_close(ours, (out, lse.mT))
    assert len(reads) >= 4
    for read in reads:
        assert_read_in_place(read, pool, layout)


def test_two_originals_scale_by_the_head_dim_of_q_alone():
    (q, qv), (k, v) = queries(), sliced(new_pool(), "v first")
    expected = formula(q, k, v, qv, scale=DIM**-0.5)
    assert_close(fa3_passes._flash_attn_forward(q, k, v, qv=qv, causal=True)[:2], expected)
    q, k, v, qv = flat(q, k, v, qv)
    options = {"q_v": qv, "causal": True, "return_softmax_lse": True, "fa_version": 3}
    ours = vllm.flash_attn_varlen_func(q, k, v, ROWS, CU_Q, KEYS, CU_K, **options)
    assert_close(ours, as_packed(*expected))


def test_slices_that_only_look_adjacent_are_copied():
    q, qv = queries()
    pool, other = new_pool(4, KEYS), new_pool(4, KEYS)
    for k, v in (
        (other[:2, :, DIM_V:], pool[:2, :, :DIM_V]),
        (pool[::2, :, DIM_V:], pool[:2, :, :DIM_V]),
        (pool[:2, :, DIM_V - 1 : -1], pool[:2, :, :DIM_V]),
    ):
        k, v = k.unsqueeze(-2), v.unsqueeze(-2)
        assert_close(fa3.flash_attn_func(q, k, v, None, True, qv), formula(q, k, v, qv)[0])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("gathers", [False, True], ids=["all keys", "chosen keys"])
def test_gradients_reach_slices_of_one_row(gathers, compiled):
    q, qv = queries()
    q, k, v, qv = leaves = [x.requires_grad_() for x in (q, *sliced(new_pool(), "v first"), qv)]
    chosen, dout = chosen_keys() if gathers else None, torch.randn_like(qv)

    def call(*tensors):
        return fa4.flash_attn_func(*tensors, chosen, causal=True)

    if compiled:
        call = torch.compile(call, fullgraph=True, backend="aot_eager")
    (out, lse), expected = call(q, k, v, qv), formula(q, k, v, qv, chosen=chosen)
    assert_close((out, lse.mT), expected)
    assert_close(*(torch.autograd.grad(x, leaves, dout) for x in (out, expected[0])))


@pytest.mark.parametrize("trains", [False, True])
def test_partly_used_sequences_with_chosen_keys(trains):
    (q, qv), (k, v), chosen = queries(), sliced(new_pool(), "v first"), chosen_keys()
    out, lse = formula(q, k, v, qv.requires_grad_(trains), (KEYS, 5), chosen=chosen)
    options = {"gather_kv_indices": chosen, "causal": True, "return_lse": True}
    used = {"seqused_k": int32(KEYS, 5)}
    by_rows = {"seqused_q": int32(ROWS, ROWS)}
    pages = {"page_table": int32(0, 1)[:, None]}
    for more in ({}, by_rows, *([] if trains else [pages, pages | by_rows])):
        ours = fa4.flash_attn_varlen_func(q, k, v, qv, **used, **more, **options)
        assert_close(ours, (out, lse.mT))
        assert ours[0].requires_grad == trains


def test_fa4_without_q_and_k(reads):
    (_, qv), v, chosen = queries(512), torch.randn(2, KEYS, 1, 512), chosen_keys()
    out, lse = formula(None, None, v.requires_grad_(), qv, scale=512**-0.5, chosen=chosen)
    dout = torch.randn_like(out)
    dv = torch.autograd.grad(out, v, dout)
    for tensors in ((None, None, v, qv), (qv, v, v, None), (qv, v, v, qv)):
        ours = fa4.flash_attn_func(*tensors, chosen, causal=True)
        assert_close(ours, (out, lse.mT))
        assert_close(torch.autograd.grad(ours[0], v, dout), dv)
    with torch.no_grad():
        options = {"gather_kv_indices": chosen, "page_table": int32(0, 1)[:, None], "causal": True}
        assert_close(fa4.flash_attn_varlen_func(None, None, v, qv, **options), (out, None))
    assert {(read.keys, read.dim_v) for read in reads} == {(v.data_ptr(), 512)}


@pytest.mark.parametrize(
    ("layout", "compiled"), [*itertools.product(LAYOUTS, [False]), ("v first", True)]
)
def test_rotating_and_appending(layout, compiled, reads):
    (q, qv), pool = queries(), new_pool()
    k_cache, v_cache = sliced(pool, layout)
    new = sliced(new_pool(2, ROWS), "apart")
    angles, before = torch.randn(KEYS, DIM // 2), int32(5, 1)
    options = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "causal": True}

    def turned(x):
        turns = torch.polar(torch.ones(()), angles[before[:, None] + torch.arange(ROWS)])
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns[:, :, None]).flatten(-2)

    k, v = k_cache.clone(), v_cache.clone()
    slots = torch.arange(2)[:, None], before[:, None] + torch.arange(ROWS)
    k[slots], v[slots] = turned(new[0]), new[1]

    def step(pool):
        caches = sliced(pool, layout) if compiled else (k_cache, v_cache)
        return fa3.flash_attn_with_kvcache(q, *caches, *new, qv, cache_seqlens=before, **options)

    out = (torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step)(pool)
    assert_close(out, formula(turned(q), k, v, qv, (8, 4))[0])
    assert_close((k_cache, v_cache), (k, v))
    if not compiled:  # this backend of the compiler copies whatever is written to
        assert_read_in_place(reads[-1], pool, layout)


@layouts
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_step_of_vllm(layout, compiled, reads):
    (q, qv), pool, table = queries(), new_pool(5, 4), int32(3, 0, 4, 1).view(2, 2)
    k, v = sliced(pool, layout)
    gathered = (x[table].flatten(1, 2) for x in (k, v))
    expected = as_packed(*formula(q, *gathered, qv, (7, 5), DIM**-0.5))
    (q, qv), out = flat(q, qv), torch.empty_like(expected[0])

    def step(k, v):
        cache = {"seqused_k": int32(7, 5), "block_table": table}
        options = {"q_v": qv, "causal": True, "out": out, "return_softmax_lse": True}
        return vllm.flash_attn_varlen_func(q, k, v, ROWS, CU_Q, KEYS, **cache, **options)

    if compiled:
        torch.compiler.reset()
        step = torch.compile(step, fullgraph=True, dynamic=layout == "apart", backend="aot_eager")
    assert_close((step(k, v)[1], out), expected[::-1])
    assert_read_in_place(reads[-1], pool, layout)


def test_one_graph_serves_any_layout():
    (q, qv), pool = queries(), new_pool()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(k, v):
        return fa3.flash_attn_with_kvcache(q, k, v, qv=qv, causal=True)

    k, v = sliced(pool, "v first")
    step(k, v)
    other, _ = sliced(new_pool(), "v first")  # with the same strides and offset
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(step(other, v), formula(q, other, v, qv)[0])


def test_wrong_arguments_append_nothing():
    (q, qv), pool = queries(), new_pool()
    (k, v), new = sliced(pool, "v first"), sliced(new_pool(2, ROWS), "apart")
    call = {"q": q, "k_cache": k, "v_cache": v, "k": new[0], "v": new[1], "qv": qv}
    fp8, before = torch.float8_e4m3fn, pool.clone()
    for wrong, error, message in [
        ({"qv": 1}, TypeError, "^qv must be a tensor"),
        ({"qv": qv.double()}, TypeError, "^qv must have q's dtype"),
        ({"q": qv, "qv": q}, ValueError, "^qv must have shape"),
        ({"q": q[..., :8]}, ValueError, "^k must have shape"),
        ({"q": q[:1], "qv": qv[:1]}, ValueError, "for each of the 1 sequences"),
        ({"k_cache": k.to(fp8), "v_cache": v.to(fp8)}, NotImplementedError, "^qv .* FP8"),
        ({"qv": qv.clone().requires_grad_()}, RuntimeError, "qv requires a gradient"),
        ({"k": None}, ValueError, "^k must be given with v"),
        ({"v": None}, ValueError, "^v must be given with k"),
    ]:
        with pytest.raises(error, match=message):
            fa3.flash_attn_with_kvcache(**call | wrong, cache_seqlens=0)
    assert torch.equal(pool, before)


def test_wrong_arguments_of_fa4():
    (q, qv), (k, v), chosen = queries(), sliced(new_pool(), "v first"), chosen_keys()
    for arguments, error, message in [
        ((None, k, v, qv), TypeError, "with qv both None"),
        ((None, None, v), TypeError, "with qv both None"),
        ((q, k, v, qv, chosen[0]), ValueError, "^gather_kv_indices must have the query rows'"),
        ((q, k, v, qv, chosen.float()), TypeError, "^gather_kv_indices must have an integer"),
    ]:
        with pytest.raises(error, match=message):
            fa4.flash_attn_func(*arguments)
