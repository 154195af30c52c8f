"""The drop-in modules, against the library's own functions on the parts that should count."""

import inspect
import math

import pytest
import torch
from torch.testing import assert_close

import fa_core as fa
from fa_core.compat import fa2, fa3, fa4

from .helpers import dense, int32, packed

CU_Q, CU_K = int32(0, 5, 12), int32(0, 8, 14)
OURS = {"scale": 0.3, "window": (2, 1), "softcap": 1.5}
THEIRS = {"softmax_scale": 0.3, "window_size": (2, 1), "softcap": 1.5}

# Names in positional order, with the defaults that are not None.
FA2_OPTIONS = (
    "dropout_p=0.0 softmax_scale causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes "
    "deterministic=False return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
FA3_OPTIONS = (
    "softmax_scale causal=False qv q_descale k_descale v_descale window_size=(-1,-1) "
    "attention_chunk=0 softcap=0.0 num_splits=1 pack_gqa deterministic=False sm_margin=0 "
    "return_attn_probs=False"
)
SIGNATURES = {
    fa2.flash_attn_func: f"q k v {FA2_OPTIONS}",
    fa2.flash_attn_kvpacked_func: f"q kv {FA2_OPTIONS}",
    fa2.flash_attn_qkvpacked_func: f"qkv {FA2_OPTIONS}",
    fa2.flash_attn_varlen_func: f"q k v {LENGTHS} {FA2_OPTIONS} block_table",
    fa2.flash_attn_varlen_kvpacked_func: f"q kv {LENGTHS} {FA2_OPTIONS}",
    fa2.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {FA2_OPTIONS}",
    fa3.flash_attn_func: f"q k v {FA3_OPTIONS}",
    fa3.flash_attn_varlen_func: f"q k v {LENGTHS} seqused_q seqused_k {FA3_OPTIONS}",
}
REFUSED = {
    *("score_mod", "score_mod_bwd", "mask_mod", "scales"),
    *("block_sparse_tensors", "block_sparse_tensors_bwd"),
}
FUNCTIONS = [getattr(module, name) for module in (fa2, fa3, fa4) for name in module.__all__]


def label(function):
    return f"{function.__module__[-3:]}.{function.__name__}"


@pytest.mark.parametrize("function", SIGNATURES, ids=label)
def test_signature(function):
    words = [
        x.name if x.default in (None, x.empty) else f"{x.name}={x.default}".replace(" ", "")
        for x in inspect.signature(function).parameters.values()
    ]
    assert words == SIGNATURES[function].split()


@pytest.mark.parametrize(
    ("function", "name"),
    [(f, name) for f in FUNCTIONS for name in inspect.signature(f).parameters if name in REFUSED],
    ids=lambda x: label(x) if callable(x) else x,
)
def test_an_unsupported_argument_names_itself(function, name):
    parameters = inspect.signature(function).parameters.values()
    parts = {"qkv": 3, "kv": 2}
    required = [torch.zeros(parts.get(x.name, 1), 1, 1) for x in parameters if x.default is x.empty]
    with pytest.raises(NotImplementedError, match=f"^{name} is not supported"):
        function(*required, **{name: 1})


@pytest.mark.parametrize("causal", [False, True])
def test_dense_calls_and_their_results(causal):
    q, k, v = dense(dim_v=8)
    out, lse = fa.attention(q, k, v, causal=causal, return_lse=True, **OURS)
    theirs = {"causal": causal, **THEIRS}
    assert_close(fa2.flash_attn_func(q, k, v, 0.0, 0.3, causal, (2, 1), 1.5), out)
    assert_close(
        fa2.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), **theirs, return_attn_probs=True),
        (out, lse, torch.empty(0)),
    )
    assert_close(fa3.flash_attn_func(q, k, v, **theirs, num_splits=4, sm_margin=8), out)
    assert_close(fa3.flash_attn_func(q, k, v, **theirs, return_attn_probs=True), (out, lse))
    assert_close(fa4.flash_attn_func(q, k, v, None, None, 0.3, causal, (2, 1), None, 1.5)[0], out)
    assert_close(fa4.flash_attn_varlen_func(q, k, v, **theirs, return_lse=True), (out, lse))


@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=str)
def test_alibi_in_fa2(shape):
    (q, k, v), slopes = dense(), torch.rand(shape)
    distance = (torch.arange(5)[:, None] + 2 - torch.arange(7)).abs()
    expected = fa.attention(q, k, v, bias=-slopes.expand(2, 4)[..., None, None] * distance)
    assert_close(fa2.flash_attn_func(q, k, v, alibi_slopes=slopes), expected)
    assert_close(fa2.flash_attn_with_kvcache(q, k, v, alibi_slopes=slopes), expected)
    flat = [x.flatten(0, 1) for x in (q, k, v, expected)]
    lengths = (int32(0, 5, 10), int32(0, 7, 14), 5, 7)
    assert_close(fa2.flash_attn_varlen_func(*flat[:3], *lengths, alibi_slopes=slopes), flat[3])


def test_dropout_in_fa2():
    def seeded(function, *arguments, **options):
        torch.manual_seed(1)
        return function(*arguments, **options)

    qkv, flat = dense(), (*packed(), CU_Q, CU_K)
    assert_close(seeded(fa2.flash_attn_func, *qkv, 0.4), seeded(fa.attention, *qkv, dropout_p=0.4))
    assert_close(
        seeded(fa2.flash_attn_varlen_func, *flat, 7, 8, 0.4),
        seeded(fa.attention_varlen, *flat, dropout_p=0.4),
    )
    for name, value in [("return_attn_probs", True), ("block_table", int32(0, 1).view(2, 1))]:
        with pytest.raises(NotImplementedError, match=name):
            fa2.flash_attn_varlen_func(*flat, 7, 8, 0.4, **{name: value})


def test_the_defaults_are_plain_attention():
    q, k, v = dense()
    for out in (fa2.flash_attn_func(q, k, v), fa3.flash_attn_func(q, k, v)):
        assert_close(out, fa.attention(q, k, v))
    assert_close(fa4.flash_attn_func(q, k, v), (fa.attention(q, k, v), None))


def test_packed_calls_and_their_results():
    q, k, v = packed(dim_v=8)
    out, lse = fa.attention_varlen(q, k, v, CU_Q, CU_K, return_lse=True, **OURS)
    lengths = (CU_Q, CU_K, 7, 8)
    kv = torch.stack([k, v], 1)
    assert_close(fa2.flash_attn_varlen_kvpacked_func(q, kv, *lengths, **THEIRS), out)
    with_lse = {**THEIRS, "return_attn_probs": True}
    assert_close(fa2.flash_attn_varlen_func(q, k, v, *lengths, **with_lse)[:2], (out, lse))
    assert_close(fa3.flash_attn_varlen_func(q, k, v, *lengths, **with_lse), (out, lse))
    assert_close(fa4.flash_attn_varlen_func(q, k, v, None, *lengths, **THEIRS), (out, None))


def test_q_k_and_v_in_one_tensor():
    q, k, v = dense(6, 6, kv_heads=4, dim_v=8)
    qkv, out = torch.stack([q, k, v], 2), fa.attention(q, k, v, **OURS)
    assert_close(fa2.flash_attn_qkvpacked_func(qkv, **THEIRS), out)
    assert_close(fa3.flash_attn_qkvpacked_func(qkv, **THEIRS), out)
    flat = fa2.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), int32(0, 6, 12), 6, **THEIRS)
    assert_close(flat, out.flatten(0, 1))

    grouped = dense(6, 6, dim_v=8)
    qkv = torch.cat(grouped, 2)
    assert_close(fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=4), fa.attention(*grouped))
    with pytest.raises(ValueError, match="num_heads_q must"):
        fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=3)


@pytest.mark.parametrize("module", [fa2, fa3, fa4])
def test_deterministic_reaches_the_backend(spy, module):
    module.flash_attn_func(*dense(), deterministic=True)
    assert spy.problems[0].has("deterministic")


def test_the_lse_of_a_row_without_keys():
    inputs = dense(3, 2)
    _, lse2, _ = fa2.flash_attn_func(*inputs, causal=True, return_attn_probs=True)
    _, cached = fa2.flash_attn_with_kvcache(*inputs, causal=True, return_softmax_lse=True)
    _, lse3 = fa3.flash_attn_func(*inputs, causal=True, return_attn_probs=True)
    _, lse4 = fa4.flash_attn_func(*inputs, causal=True, return_lse=True)
    firsts = [x[..., 0].unique().item() for x in (lse2, cached, lse3, lse4)]
    assert firsts == [math.inf, math.inf, -math.inf, -math.inf]


def test_fa4_has_sinks_and_returns_lse_in_training():
    qkv, sinks = dense(), torch.randn(4, requires_grad=True)
    expected = fa.attention(*qkv, sinks=sinks, return_lse=True)
    for function in (fa4.flash_attn_func, fa4.flash_attn_varlen_func):
        results = function(*qkv, learnable_sink=sinks)
        assert_close(results, expected)
        assert results[0].requires_grad


def used_parts(q, k, v, used_q, used_k):
    """Causal attention on the leading rows of dense tensors, with 0 and -inf elsewhere."""
    out, lse = q.new_zeros(*q.shape[:-1], v.shape[-1]), q.new_full(q.shape[:-1], -math.inf)
    for entry, (rows, keys) in enumerate(zip(used_q, used_k, strict=True)):
        parts = (q[entry, None, :rows], k[entry, None, :keys], v[entry, None, :keys])
        part, part_lse = fa.attention(*parts, causal=True, return_lse=True)
        out[entry, :rows], lse[entry, :rows] = part[0], part_lse[0].mT
    return out, lse.mT


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("pack_q", [False, True])
@pytest.mark.parametrize("pack_k", [False, True])
@pytest.mark.parametrize(("used_q", "used_k"), [(None, [3, 7]), ([2, 4], None), ([5, 1], [0, 4])])
def test_partly_used_sequences(training, pack_q, pack_k, used_q, used_k):
    q, k, v = leaves = dense()
    used = {"seqused_q": used_q and int32(*used_q), "seqused_k": used_k and int32(*used_k)}
    used_q, used_k = used_q or [5, 5], used_k or [7, 7]
    k[0, used_k[0] :] = v[0, used_k[0] :] = math.nan
    for x in leaves:
        x.requires_grad_(training)
    expected = used_parts(q, k, v, used_q, used_k)
    if pack_q:
        q, used["cu_seqlens_q"] = q.flatten(0, 1), int32(0, 5, 10)
        expected = expected[0].flatten(0, 1), expected[1].transpose(0, 1).flatten(1)
    if pack_k:
        k, v, used["cu_seqlens_k"] = k.flatten(0, 1), v.flatten(0, 1), int32(0, 7, 14)
    results = fa4.flash_attn_varlen_func(q, k, v, **used, causal=True, return_lse=True)
    assert_close(results, expected)
    if pack_q and pack_k:
        hints = {"max_seqlen_q": 5, "max_seqlen_k": 7}
        assert_close(fa3.flash_attn_varlen_func(q, k, v, **used, **hints, causal=True), expected[0])
    if training:
        assert_close(
            *(torch.autograd.grad(x[0].square().sum(), leaves) for x in (results, expected))
        )


@pytest.mark.parametrize("used_q", [None, [2, 5]])
@pytest.mark.parametrize("used_k", [None, [3, 7]])
def test_paged_keys_in_a_varlen_call(used_q, used_k):
    q, k, v = dense(5, 8)
    out, lse = used_parts(q, k, v, used_q or [5, 5], used_k or [8, 8])
    pages = [x.view(4, 4, 2, -1).flip(0) for x in (k, v)]
    table = int32(3, 2, 1, 0).view(2, 2)
    used = {"seqused_q": used_q and int32(*used_q), "seqused_k": used_k and int32(*used_k)}
    options = {"page_table": table, "causal": True, "return_lse": True}
    assert_close(fa4.flash_attn_varlen_func(q, *pages, **used, **options), (out, lse))
    if used_k and not used_q:
        lengths = (int32(0, 5, 10), int32(0, 3, 10), 5, 7)
        options = {"causal": True, "block_table": table}
        flat = fa2.flash_attn_varlen_func(q.flatten(0, 1), *pages, *lengths, **options)
        assert_close(flat, out.flatten(0, 1))


def test_combine():
    q, k, v = dense(5, 8)
    out, lse = fa.attention(q, k, v, return_lse=True)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    outs, lses = zip(*(fa.attention(q, *half, return_lse=True) for half in halves), strict=True)
    parts = torch.stack(outs), torch.stack(lses).mT
    assert_close(fa3.flash_attn_combine(*parts), (out, lse.mT))
    assert_close(fa3.flash_attn_combine(*parts, out_dtype=torch.half)[0], out.half())
    target = torch.empty_like(out)
    assert fa3.flash_attn_combine(*parts, target)[0] is target
    assert_close(target, out)


def test_unpad_and_pad():
    x = torch.randn(2, 3, 5, requires_grad=True)
    mask, unused = torch.tensor([[0, 1, 1], [1, 0, 0]]), torch.tensor([[0, 0, 0], [0, 1, 0]])
    tokens, indices, cu_seqlens, longest, used = fa2.unpad_input(x, mask)
    assert_close(
        (tokens, cu_seqlens, longest, used), (x[mask == 1], int32(0, 2, 3), 2, int32(2, 1))
    )
    padded = fa2.pad_input(tokens, indices, 2, 3)
    assert_close(padded, x * mask[..., None])
    assert_close(torch.autograd.grad(padded.sum(), x)[0], mask[..., None].expand_as(x).float())
    _, indices, cu_seqlens, _, used = fa2.unpad_input(x, mask, unused)
    assert [t.tolist() for t in (indices, cu_seqlens, used)] == [[1, 2, 3, 4], [0, 2, 4], [2, 1]]


def test_fa3s_margin_reaches_the_plan(spy):
    q, k, v = dense(batch=1)
    bounds = [torch.tensor([0, x.shape[1]]) for x in (q, k)]
    fa3.flash_attn_func(q, k, v, sm_margin=1)
    fa3.flash_attn_qkvpacked_func(torch.stack([q] * 3, 2), sm_margin=2)
    fa3.flash_attn_varlen_func(q[0], k[0], v[0], *bounds, 0, 0, sm_margin=3)
    fa3.flash_attn_with_kvcache(q, k, v, sm_margin=4)
    assert [call.sm_margin for call in spy.forwards] == [1, 2, 3, 4]
