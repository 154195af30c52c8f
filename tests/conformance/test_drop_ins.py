"""The drop-in modules on wrong device values, and on the odd arguments that the originals take."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

import fa_core as fa
from fa_core.compat import fa2, fa3, fa4

from .harness import as_latent, assert_matches, dense_inputs, differentiate, with_key_indices
from .harness.kvcache import int32

pytestmark = pytest.mark.needs("first_choice")  # they have no `backend` argument
both = pytest.mark.parametrize("module", [fa2, fa3], ids=["fa2", "fa3"])
CAPACITY = 16
MLA = {"heads": 16, "kv_heads": 1, "dim": 576, "dim_v": 512}


def decode_step(backend, entries=2, new=1):
    """Two requests' `q`, the caches, and their new `k` and `v`."""
    q, k, v = dense_inputs(backend, 2, new)[:3]
    return (q, *dense_inputs(backend, entries, CAPACITY, seed=1)[1:3], k, v)


def cloned(tensors):
    return [x.clone() for x in tensors]


def rotary(q):
    angles = torch.arange(CAPACITY, device=q.device)[:, None] * torch.ones(8, device=q.device)
    return {"rotary_cos": angles.cos().to(q.dtype), "rotary_sin": angles.sin().to(q.dtype)}


def assert_equal(results, expected):
    assert_close(results, expected, rtol=0, atol=0)


@contextlib.contextmanager
def without_sync(backend):
    with contextlib.ExitStack() as stack:
        if backend.device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


@both
@pytest.mark.parametrize(
    ("length", "read_as"), [(CAPACITY, CAPACITY), (2**31 - 1, CAPACITY), (-1, 0), (-99, 0)]
)
def test_rotary_with_a_wrong_length(backend, module, length, read_as):
    before = decode_step(backend, new=2)
    given, expected, tables = cloned(before), cloned(before), rotary(before[0])
    wrong, right = int32(backend, [3, length]), int32(backend, [3, read_as])
    longer = {name: torch.cat([x, x[-1:], x[-1:]]) for name, x in tables.items()}
    wanted = module.flash_attn_with_kvcache(*expected, **longer, cache_seqlens=right, causal=True)
    with without_sync(backend):
        out = module.flash_attn_with_kvcache(*given, **tables, cache_seqlens=wrong, causal=True)
    assert_equal((out, given), (wanted, expected))
    if read_as == CAPACITY:
        assert_equal([x[1] for x in given], [x[1] for x in before])


def test_a_position_outside_the_tables_is_named_on_request(backend, monkeypatch):
    tensors = decode_step(backend)
    options = {"cache_seqlens": 3, "rotary_seqlens": int32(backend, [0, 99]), **rotary(tensors[0])}
    assert fa3.flash_attn_with_kvcache(*tensors, **options).isfinite().all()
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    with pytest.raises(ValueError, match="16 rows and one position is 99"):
        fa3.flash_attn_with_kvcache(*tensors, **options)


@pytest.mark.parametrize("paged", [False, True], ids=["dense", "paged"])
@pytest.mark.parametrize("entry", [-1, 3, 2**31 - 1])
def test_a_batch_index_outside_the_cache(backend, paged, entry):
    given = decode_step(backend, entries=3)
    q, k_cache, v_cache, k, v = expected = cloned(given)
    lengths, entries = int32(backend, [5, 7]), int32(backend, [0, entry])
    pages = int32(backend, [[0], [-1]])
    wanted = fa.attention_with_kvcache(q, k_cache, v_cache, lengths, k=k, v=v, page_table=pages)
    table = int32(backend, [[0], [1], [2]]) if paged else None
    with without_sync(backend):
        out = fa3.flash_attn_with_kvcache(
            *given, cache_seqlens=lengths, cache_batch_idx=entries, page_table=table
        )
    assert_equal((out, given), (wanted, expected))


def test_wrong_boundaries_of_new_keys_are_read_as_the_core_reads_them(backend):
    results = []
    for lengths, bounds in (([-4, 5], [-2, 3, 99]), ([0, 5], [0, 3, 4])):
        q, *caches, k, v = decode_step(backend, new=2)
        out = fa3.flash_attn_with_kvcache(
            *(q, *caches, k.flatten(0, 1), v.flatten(0, 1)),
            cache_seqlens=int32(backend, lengths),
            cu_seqlens_k_new=int32(backend, bounds),
            **rotary(q),
        )
        results.append((out, caches))
    assert_equal(*results)


@pytest.mark.parametrize("causal", [False, True])
def test_chunks_on_every_kind_of_call(backend, causal):
    inputs = dense_inputs(backend, 2, 150, 333)
    q, k, v = inputs[:3]
    chunks = torch.arange(333, device=backend.device) // 100
    inputs = inputs._replace(bias=chunks[-150:, None] == chunks)
    flat = [x.flatten(0, 1) for x in (q, k, v)]
    bounds = int32(backend, [0, 150, 300]), int32(backend, [0, 333, 666])
    options = {"attention_chunk": 100, "causal": causal}
    calls = (
        lambda: fa3.flash_attn_func(q, k, v, **options),
        lambda: fa3.flash_attn_varlen_func(*flat, *bounds, 150, 333, **options).unflatten(
            0, (2, -1)
        ),
        lambda: fa3.flash_attn_with_kvcache(q, k, v, **options),
    )
    for call in calls:
        call()  # loads the kernels
        with without_sync(backend):
            out = call()
        assert_matches({"out": out}, inputs, causal=causal)


def test_padding_drops_tokens_outside_the_batch(backend):
    tokens = torch.arange(1.0, 5, device=backend.device, requires_grad=True)
    padded = fa2.pad_input(tokens, int32(backend, [2, -1, 4, 0]), 2, 2)
    assert padded.tolist() == [[4, 0], [1, 0]]
    assert torch.autograd.grad(padded.sum(), tokens)[0].tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("module", [fa2, fa3, fa4], ids=["fa2", "fa3", "fa4"])
def test_tensors_as_numbers(backend, module):
    qkv = dense_inputs(backend, 2, 9)[:3]
    numbers = {"softmax_scale": 0.25, "window_size": (2, 1), "softcap": 1.5}
    tensors = {name: torch.tensor(x, device=backend.device) for name, x in numbers.items()}
    expected = module.flash_attn_func(*qkv, **numbers)
    for window in (tensors["window_size"], tuple(tensors["window_size"])):
        assert_equal(module.flash_attn_func(*qkv, **{**tensors, "window_size": window}), expected)
    with pytest.raises(ValueError, match="softmax_scale has no derivative"):
        module.flash_attn_func(*qkv, softmax_scale=tensors["softmax_scale"].requires_grad_())


def test_fa2_uses_the_first_entries_of_a_larger_cache(backend):
    given = decode_step(backend, entries=5)
    q, k_cache, v_cache, k, v = expected = cloned(given)
    lengths = int32(backend, [5, 7])
    wanted = fa.attention_with_kvcache(q, k_cache[:2], v_cache[:2], lengths, k=k, v=v)
    out = fa2.flash_attn_with_kvcache(*given, cache_seqlens=lengths)
    assert_equal((out, given), (wanted, expected))


def test_fa4_with_pages_and_a_sink_parameter(backend):
    q, k, v, _, _ = decode_step(backend, new=3)
    sink = torch.nn.Parameter(torch.tensor([1.0, 3, -torch.inf, 2], device=backend.device))
    options = {"page_table": int32(backend, [[0], [1]]), "learnable_sink": sink, "return_lse": True}
    out, lse = fa4.flash_attn_varlen_func(q, k, v, **options)
    with torch.no_grad():
        assert_equal((out, lse), fa4.flash_attn_varlen_func(q, k, v, **options))

    wide = [x.detach().cpu().double() for x in (q, k, v, sink)]
    exact = fa.attention(*wide[:3], sinks=wide[3].requires_grad_(), return_lse=True)
    (got,) = torch.autograd.grad(out.float().square().sum() + lse.sum(), sink)
    (wanted,) = torch.autograd.grad(exact[0].square().sum() + exact[1].sum(), wide[3])
    assert (got.cpu() - wanted).norm() < 2 * torch.finfo(q.dtype).eps * wanted.norm()


@pytest.mark.needs("wide_kernels")
@pytest.mark.usefixtures("ran_on_the_backend")
def test_fa3_reads_a_latent_cache(backend):
    x = as_latent(dense_inputs(backend, 2, 2, 64, **MLA))
    (qv, q), (v, k) = (tensor.split([512, 64], -1) for tensor in (x.q, x.k.flip(0)))
    cache = {"cache_seqlens": int32(backend, [64, 64]), "page_table": int32(backend, [[1], [0]])}
    with without_sync(backend):
        out = fa3.flash_attn_with_kvcache(q, k, v, qv=qv, causal=True, **cache)
    assert_matches({"out": out}, x, causal=True, dim_v=512)


@pytest.mark.needs("wide_kernels")
@pytest.mark.usefixtures("ran_on_the_backend")
def test_fa4_trains_on_gathered_keys(backend):
    def forward(x):
        (qv, q), (v, k) = (tensor.split([512, 64], -1) for tensor in (x.q, x.k))
        out, lse = fa4.flash_attn_func(q, k, v, qv, x.key_indices[:, :, 0], return_lse=True)
        return out, lse.mT

    inputs = with_key_indices(as_latent(dense_inputs(backend, 2, 5, 90, **MLA)), 70)
    assert_matches(differentiate(forward, inputs._replace(v=None)), inputs, dim_v=512)
