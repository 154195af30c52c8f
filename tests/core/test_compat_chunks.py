"""FlashAttention 3's `attention_chunk`, against a boolean bias on each sequence."""

import pytest
import torch
from torch.testing import assert_close

import fa_core as fa
from fa_core.compat import fa3

from .helpers import dense, int32, packed
from .test_compat_kvcache import ROTARY, caches, turned

CHUNK = {"attention_chunk": 3}


def chunked(q, k, v, chunk=3, **options):
    """One sequence. Its last row sits at its last key."""
    positions = torch.arange(len(k) - len(q), len(k))
    same = positions[:, None] // chunk == torch.arange(len(k)) // chunk
    return fa.attention(q[None], k[None], v[None], bias=same, **options)[0]


def with_gradients(out, leaves):
    return out, torch.autograd.grad(out.square().sum(), leaves)


@pytest.mark.parametrize("lengths", [(8, 8), (4, 11), (11, 4)], ids=str)
@pytest.mark.parametrize("chunk", [1, 3, 2**40])
@pytest.mark.parametrize(
    ("causal", "window"), [(False, (-1, -1)), (True, (-1, -1)), (False, (1, 1))]
)
def test_dense(lengths, chunk, causal, window):
    qkv = dense(*lengths, requires_grad=True)
    out = fa3.flash_attn_func(*qkv, causal=causal, window_size=window, attention_chunk=chunk)
    parts = [chunked(*x, chunk, causal=causal, window=window) for x in zip(*qkv, strict=True)]
    assert_close(with_gradients(out, qkv), with_gradients(torch.stack(parts), qkv))


def test_q_k_and_v_in_one_tensor():
    qkv = dense(8, 8, kv_heads=4, dim_v=8)
    expected = torch.stack([chunked(*x) for x in zip(*qkv, strict=True)])
    assert_close(fa3.flash_attn_qkvpacked_func(torch.stack(qkv, 2), **CHUNK), expected)


@pytest.mark.parametrize(
    ("used_q", "used_k"), [(None, None), (None, [4, 0, 5]), ([2, 0, 5], [7, 0, 6])]
)
def test_packed(used_q, used_k):
    q, k, v = leaves = packed(13, 14, requires_grad=True)  # the last row is in no sequence
    cu_q, cu_k = int32(0, 5, 5, 12), int32(0, 7, 8, 14)
    used = [x and int32(*x) for x in (used_q, used_k)]
    out = fa3.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 7, 7, *used, **CHUNK)
    expected = torch.zeros_like(out)
    for b in range(3):
        rows = slice(cu_q[b], cu_q[b] + used_q[b] if used_q else cu_q[b + 1])
        keys = slice(cu_k[b], cu_k[b] + used_k[b] if used_k else cu_k[b + 1])
        expected[rows] = chunked(q[rows], k[keys], v[keys])
    assert_close(with_gradients(out, leaves), with_gradients(expected, leaves))


@pytest.mark.parametrize("training", [False, True])
def test_packed_queries_on_dense_keys(training):
    (q, k, v), used = dense(4, 9, requires_grad=training), [8, 6]
    arguments = (q.flatten(0, 1), k, v, int32(0, 4, 8), None, 4, 9, None, int32(*used))
    expected = [chunked(q[b], k[b, :n], v[b, :n]) for b, n in enumerate(used)]
    assert_close(fa3.flash_attn_varlen_func(*arguments, **CHUNK), torch.cat(expected))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("padding", [None, [4, 1]])
def test_a_cache_with_rotary_and_left_padding(causal, padding):
    """Chunks begin after the padding. Like a window, they give each query its own rotation."""
    (q, k, v), (given, expected) = dense(4, 4), caches(batch=3)
    lengths, entries = [6, 1], [2, 0]
    out = fa3.flash_attn_with_kvcache(
        *(q, *given, k, v),
        cache_seqlens=int32(*lengths),
        cache_batch_idx=int32(*entries),
        cache_leftpad=padding and int32(*padding),
        causal=causal,
        **ROTARY,
        **CHUNK,
    )
    for b, (length, entry) in enumerate(zip(lengths, entries, strict=True)):
        (keys, values), new = (x[entry] for x in expected), torch.arange(length, length + 4)
        keys[new], values[new] = turned(k[b], new), v[b]
        seen = slice(padding[b] if padding else 0, length + 4)
        assert_close(out[b], chunked(turned(q[b], new), keys[seen], values[seen], causal=causal))
    assert_close(given, expected)


@pytest.mark.parametrize("new", [None, "as the queries", "other boundaries"])
def test_ragged_queries_on_pages(new):
    (q, k, v), (given, expected) = (x[0] for x in dense(6, 6, batch=1)), caches()
    lengths, cu_q = [7, 3], int32(0, 1, 5)
    cu_k = {None: int32(0, 0, 0), "as the queries": cu_q, "other boundaries": int32(0, 4, 6)}[new]
    out = fa3.flash_attn_with_kvcache(
        *(q, *(x.view(6, 4, 2, -1) for x in given)),
        **({"k": k, "v": v, "cu_seqlens_k_new": cu_k} if new else {}),
        cache_seqlens=int32(*lengths),
        page_table=int32(*range(6)).view(2, 3),
        cu_seqlens_q=cu_q,
        **CHUNK,
    )
    for b, length in enumerate(lengths):
        rows, added = (slice(*cu[b : b + 2].tolist()) for cu in (cu_q, cu_k))
        keys = [torch.cat([x[b, :length], y[added]]) for x, y in zip(expected, (k, v), strict=True)]
        assert_close(out[rows], chunked(q[rows], *keys))
    assert not out[5:].any()


def test_one_graph_for_any_chunk():
    compiled = torch.compile(fa3.flash_attn_func, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, (seq, chunk) in enumerate([(9, 3), (11, 5)]):
        qkv = dense(seq, 13)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            out = compiled(*qkv, attention_chunk=chunk)
        assert_close(out[0], chunked(*(x[0] for x in qkv), chunk))


@pytest.mark.parametrize(("chunk", "error"), [(-1, ValueError), (2.5, TypeError)])
def test_a_wrong_chunk(chunk, error):
    with pytest.raises(error, match=f"attention_chunk must be .* got ({chunk}|float)"):
        fa3.flash_attn_func(*dense(), attention_chunk=chunk)


def test_wrong_shapes_are_still_named():
    with pytest.raises(ValueError, match="q must have 4 dimensions"):
        fa3.flash_attn_func(*(x[0, 0] for x in dense()), **CHUNK)
    with pytest.raises(ValueError, match="cu_seqlens_k must have as many entries"):
        fa3.flash_attn_varlen_func(*packed(), int32(0, 5, 12), int32(0, 1, 2, 14), 7, 7, **CHUNK)
    with pytest.raises(ValueError, match="cache_seqlens must"):
        fa3.flash_attn_with_kvcache(*dense(), cache_seqlens=int32(1, 2, 3), **CHUNK)
