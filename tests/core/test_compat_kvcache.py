"""`flash_attn_with_kvcache`, against a loop over the sequences."""

import pytest
import torch
from torch.testing import assert_close

import fa_core as fa
from fa_core.compat import fa2, fa3

from .helpers import dense, int32

both = pytest.mark.parametrize("module", [fa2, fa3], ids=["fa2", "fa3"])

ANGLES = torch.arange(20.0)[:, None] * torch.tensor([1.0, 0.3, 0.05])  # 6 of 8 columns turn
ROTARY = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}


def turned(x, positions, interleaved=True):
    """`(rows, heads, dim)`, with each pair of columns multiplied as a complex number."""
    real, imaginary = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    z = torch.complex(x[..., real], x[..., imaginary]) * (1j * ANGLES[positions, None]).exp()
    x = x.clone()
    x[..., real], x[..., imaginary] = z.real, z.imag
    return x


def step(q, k, v, k_cache, v_cache, length, first=0, **options):
    """Append to one sequence's cache, and attend to its keys from `first` on."""
    stop = length + len(k)
    k_cache[length:stop], v_cache[length:stop] = k, v
    return fa.attention(q[None], k_cache[None, first:stop], v_cache[None, first:stop], **options)[0]


def caches(batch=2):
    """The caches, and copies of them."""
    _, k_cache, v_cache = dense(1, 12, batch=batch)
    return (k_cache, v_cache), (k_cache.clone(), v_cache.clone())


@both
@pytest.mark.parametrize(("given", "length"), [(None, 12), (7, 7), (int32(7, 7), 7)], ids=str)
def test_lengths_as_nothing_a_number_or_a_tensor(module, given, length):
    q, k_cache, v_cache = dense(2, 12)
    out, lse, *rest = module.flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        cache_seqlens=given,
        softmax_scale=0.2,
        softcap=1.0,
        return_softmax_lse=True,
    )
    k, v = k_cache[:, :length], v_cache[:, :length]
    assert_close((out, lse), fa.attention(q, k, v, scale=0.2, softcap=1.0, return_lse=True))
    assert len(rest) == (0 if module is fa2 else 2)


@both
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    ("causal", "window"), [(False, (-1, -1)), (True, (-1, -1)), (False, (3, -1))]
)
def test_rotary_batch_indices_and_left_padding(module, interleaved, causal, window):
    (q, k, v), (given, expected) = dense(3, 3), caches(batch=4)
    lengths, entries, padding = [6, 2], [3, 1], [4, 0]
    out = module.flash_attn_with_kvcache(
        q,
        *given,
        k,
        v,
        **ROTARY,
        rotary_interleaved=interleaved,
        cache_seqlens=int32(*lengths),
        cache_batch_idx=int32(*entries),
        cache_leftpad=int32(*padding),
        causal=causal,
        window_size=window,
    )
    for b, (length, entry, first) in enumerate(zip(lengths, entries, padding, strict=True)):
        positions = [length, length + 1, length + 2]
        q_positions = positions if causal or window != (-1, -1) else [length] * 3
        new = turned(q[b], q_positions, interleaved), turned(k[b], positions, interleaved), v[b]
        own = [x[entry] for x in expected]
        assert_close(out[b], step(*new, *own, length, first, causal=causal, window=window))
    assert_close(given, expected)


@pytest.mark.parametrize(("module", "name"), [(fa2, "block_table"), (fa3, "page_table")])
def test_a_page_table(module, name):
    (q, k, v), (given, expected) = dense(2, 2), caches()
    pages = [x.view(6, 4, 2, -1) for x in given]
    table = {name: int32(3, 4, 5, 0, 1, 2).view(2, 3), "cache_batch_idx": int32(1, 0)}
    out = module.flash_attn_with_kvcache(q, *pages, k, v, cache_seqlens=7, **table)
    for b in range(2):
        assert_close(out[b], step(q[b], k[b], v[b], expected[0][b], expected[1][b], 7))
    assert_close(given, expected)


@pytest.mark.parametrize("new", ["as the queries", "other boundaries", "dense"])
def test_ragged_calls_of_fa3(new):
    (q, k, v), (given, expected) = dense(9, 9, batch=1), caches()
    q, k, v, cu_q = q[0], k[0], v[0], int32(0, 1, 5)  # the last rows are padding
    cu_k = {"as the queries": cu_q, "other boundaries": int32(0, 3, 5), "dense": int32(0, 2, 4)}[
        new
    ]
    rows = {"k": k, "v": v, "cu_seqlens_k_new": cu_k}
    if new == "dense":
        rows = {"k": k[:4].unflatten(0, (2, 2)), "v": v[:4].unflatten(0, (2, 2))}
    lengths, firsts, padding = [6, 2], [1, 16], [2, 1]
    out = fa3.flash_attn_with_kvcache(
        q,
        *given,
        **rows,
        **ROTARY,
        rotary_seqlens=int32(*firsts),
        cache_seqlens=int32(*lengths),
        cache_leftpad=int32(*padding),
        cu_seqlens_q=cu_q,
        causal=True,
    )
    for b in range(2):
        rows, keys = (slice(*cu[b : b + 2].tolist()) for cu in (cu_q, cu_k))
        rotated = [turned(x, firsts[b] + torch.arange(len(x))) for x in (q[rows], k[keys])]
        own = [x[b] for x in expected]
        assert_close(out[rows], step(*rotated, v[keys], *own, lengths[b], padding[b], causal=True))
    assert not out[5:].any()
    assert_close(given, expected)


@both
def test_num_splits_reaches_the_backend(spy, module):
    for num_splits in (0, 1, 5):
        module.flash_attn_with_kvcache(*dense(), num_splits=num_splits)
    assert [call.num_splits for call in spy.forwards] == [0, 1, 5]


@both
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": None}, "cache_seqlens must be given with k"),
        ({"k": None, "v": None}, "k and v must be given with rotary_cos"),
        ({"rotary_sin": None}, r"rotary_sin must both have shape .* got \(20, 3\) and None"),
        (dict.fromkeys(ROTARY, torch.ones(20, 5)), "rotary_cos must have at most half"),
    ],
)
def test_a_wrong_call_names_the_argument(module, changes, message):
    q, k, v = dense(1, 1)
    arguments = {"k": k, "v": v, "cache_seqlens": 3, **ROTARY, **changes}
    with pytest.raises(ValueError, match=message):
        module.flash_attn_with_kvcache(q, *caches()[0], **arguments)


def test_one_graph():
    (q, k, v), (given, expected) = dense(2, 2), caches()
    arguments = {"cache_seqlens": 5, "cache_leftpad": int32(1, 0), "causal": True, **ROTARY}
    compiled = torch.compile(fa2.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    assert_close(
        (compiled(q, *given, k, v, **arguments), given),
        (fa2.flash_attn_with_kvcache(q, *expected, k, v, **arguments), expected),
    )
