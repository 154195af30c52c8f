"""`compat.vllm`, with calls shaped as vLLM's FlashAttention backend makes them."""

import pytest
import torch

import fa_core as fa
from fa_core.compat.vllm import flash_attn_varlen_func, get_scheduler_metadata

from .harness import (
    as_latent,
    assert_identical,
    assert_matches,
    boundaries,
    packed_inputs,
    with_sinks,
)
from .harness.fp8 import FP8
from .harness.kvcache import int32
from .test_drop_ins import without_sync

pytestmark = pytest.mark.needs("first_choice")
runs = pytest.mark.usefixtures("ran_on_the_backend")

PAGE, KV_HEADS = 16, 2
# A decode, a chunk of a prefill, a whole prefill, and a request that pads a CUDA graph.
QUERIES, KEYS = [1, 20, 35, 0], [70, 52, 35, 0]


def requests(backend, queries=QUERIES, keys=KEYS):
    return packed_inputs(backend, boundaries(queries), boundaries(keys))


def step(backend, x, layout="NHD"):
    """The keywords of one step. K and V are views of one pool, whose free slots hold NaN."""
    lengths = x.cu_seqlens_k.diff()
    table = torch.randperm(24, generator=torch.Generator().manual_seed(0))[: 6 * len(lengths)] + 1
    table = table.view(-1, 6).to(backend.device)
    if layout == "NHD":
        pool = x.k.new_full((2, 25, PAGE, KV_HEADS, 64), torch.nan)
    else:
        pool = x.k.new_full((25, 2, KV_HEADS, PAGE, 64), torch.nan).permute(1, 0, 3, 2, 4)
    for pages, (_, keys) in zip(table, x.sequences(), strict=True):
        index = torch.arange(keys.stop - keys.start, device=backend.device)
        pool[:, pages[index // PAGE], index % PAGE] = torch.stack([x.k[keys], x.v[keys]])
        pages[-(-len(index) // PAGE) :] = 0
    # vLLM passes them beside 16-bit tensors too, where they must not count.
    descale = torch.tensor(0.5, device=backend.device).expand(len(lengths), KV_HEADS)
    return {
        "q": x.q,
        "k": pool[0],
        "v": pool[1],
        "cu_seqlens_q": x.cu_seqlens_q,
        "max_seqlen_q": 35,
        "seqused_k": lengths,
        "max_seqlen_k": 70,
        "softmax_scale": 0.125,
        "causal": True,
        "alibi_slopes": x.alibi_slopes,
        "window_size": [-1, -1],
        "block_table": table.int(),
        "softcap": 0,
        "scheduler_metadata": get_scheduler_metadata(batch_size=len(lengths), page_size=PAGE),
        "fa_version": 3,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale"), descale),
        "num_splits": 0,
        "s_aux": x.sinks,
    }


@runs
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("model", ["plain", "sinks", "softcap", "alibi"])
def test_a_mixed_batch_writes_into_out(backend, layout, model):
    x, given, expected = requests(backend), {}, {}
    if model == "sinks":
        x = with_sinks(x)
        x = x._replace(sinks=x.sinks.to(x.q.dtype))
        given, expected = {"window_size": [17, 0], "num_splits": 32}, {"window": (17, 0)}
    elif model == "softcap":
        given, expected = {"softcap": 3.0, "num_splits": 1, "window_size": None}, {"softcap": 3.0}
    elif model == "alibi":
        x = x._replace(alibi_slopes=torch.linspace(0.02, 0.2, 4, device=backend.device))
        given = {"fa_version": 2}
    call, output = step(backend, x, layout) | given, x.q.new_full((64, 4, 64), 7)
    out = output[: len(x.q)]
    with torch.inference_mode(), without_sync(backend):
        assert flash_attn_varlen_func(**call, out=out) is out
    assert_matches({"out": out}, x, causal=True, **expected)
    assert (output[len(x.q) :] == 7).all()


@runs
@pytest.mark.parametrize("fp8_q", [False, True])
def test_an_fp8_cache(backend, fp8_q):
    x = requests(backend)
    x = x._replace(**{name: getattr(x, name).to(FP8).to(x.q.dtype) for name in "qkv"})
    call, scales = step(backend, x), {}
    for name, factor in list(zip("qkv", (0.5, 0.25, 2.0), strict=True))[not fp8_q :]:
        call[name] = call[name].to(FP8)
        scales[f"{name}_scale"] = torch.tensor(factor, device=backend.device)
        call[f"{name}_descale"] = scales[f"{name}_scale"].expand(len(KEYS), KV_HEADS)
    with without_sync(backend):
        out = flash_attn_varlen_func(**call, out=torch.empty_like(x.q))
    if fp8_q:  # test_fp8_cache.py judges its rounding
        tensors = (call[name] for name in ("q", "k", "v", "seqused_k"))
        where = {"page_table": call["block_table"], "cu_seqlens_q": x.cu_seqlens_q}
        expected = fa.attention_with_kvcache(*tensors, causal=True, **where, **scales)
        assert_identical({"out": out}, {"out": expected})
    else:
        assert_matches({"out": out}, x._replace(k=x.k / 4, v=x.v * 2), causal=True)


@runs
def test_an_encoder_by_position(backend):
    x = requests(backend, [5, 30], [5, 30])
    with without_sync(backend):
        out = flash_attn_varlen_func(*x[:3], 30, x.cu_seqlens_q, 30, x.cu_seqlens_k, num_splits=1)
    assert_matches({"out": out}, x)


@runs
def test_a_cascade_merges_a_shared_prefix_with_each_suffix(backend):
    x = with_sinks(requests(backend, [1, 3], [40, 60]))
    x.k[40:72], x.v[40:72] = x.k[:32], x.v[:32]
    call = step(backend, x) | {"return_softmax_lse": True}
    table, one = call["block_table"], call["k_descale"][:1]
    prefix = {
        "cu_seqlens_q": int32(backend, [0, 4]),
        "seqused_k": int32(backend, [32]),
        "block_table": table[:1],
        "causal": False,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale"), one),
    }
    suffix = {"seqused_k": call["seqused_k"] - 32, "block_table": table[:, 2:], "s_aux": None}
    outs, lses = zip(*(flash_attn_varlen_func(**call | x) for x in (prefix, suffix)), strict=True)
    out, lse = fa.merge_attention(torch.stack(outs), torch.stack(lses))
    assert_matches({"out": out, "lse": lse}, x, causal=True)


@runs
@pytest.mark.parametrize(("fa_version", "expected"), [(2, torch.inf), (3, -torch.inf)])
def test_the_lse_of_a_request_without_context(backend, fa_version, expected):
    call = step(backend, requests(backend, [1, 1], [0, 9])) | {"fa_version": fa_version}
    out, lse = flash_attn_varlen_func(**call, return_softmax_lse=True)
    assert (lse[:, 0] == expected).all() and lse[:, 1].isfinite().all() and not out[0].any()


@pytest.mark.parametrize(
    "name",
    [
        *("dropout_p", "return_attn_probs", "output_scale", "cp_world_size", "cp_rank"),
        *("cp_tot_seqused_k", "mask_mod", "block_sparse_tensors", "dynamic_causal"),
    ],
)
def test_what_cannot_be_honoured_is_named(backend, name):
    with pytest.raises(NotImplementedError, match=f"^{name} is not supported"):
        flash_attn_varlen_func(**step(backend, requests(backend)), **{name: 2})


def test_wrong_arguments(backend):
    x = requests(backend)
    call = step(backend, x)
    for wrong, error, message in [
        ({"cu_seqlens_k": x.cu_seqlens_k}, ValueError, "give either"),
        ({"cu_seqlens_k": x.cu_seqlens_k, "seqused_k": None}, ValueError, "give either"),
        ({"fa_version": 5}, ValueError, "fa_version must be"),
        ({"causal": call["seqused_k"] > 0}, TypeError, "causal must be one bool"),
    ]:
        with pytest.raises(error, match=message):
            flash_attn_varlen_func(**call | wrong)


@runs
@pytest.mark.parametrize("layout", ["v first", "k first", "apart"])
def test_latent_attention(backend, layout):
    shape = {"heads": 4, "kv_heads": 1, "dim": 576, "dim_v": 512}
    x = as_latent(packed_inputs(backend, boundaries([1, 2]), boundaries([32, 27]), **shape))
    pool = torch.cat([x.k, x.k.new_full((5, 1, 576), torch.nan)]).view(4, PAGE, 1, 576).flip(0)
    v, k = pool.split([512, 64], -1)
    if layout == "k first":
        k, v = torch.cat([k, v], -1).split([64, 512], -1)
    elif layout == "apart":
        k, v = k.contiguous(), v.contiguous()
    cache = {"seqused_k": x.cu_seqlens_k.diff(), "block_table": int32(backend, [[3, 2], [1, 0]])}
    options = {"softmax_scale": 0.07, "causal": True, "return_softmax_lse": True}
    q_v, q = x.q.split([512, 64], -1)
    with without_sync(backend):
        out, lse = flash_attn_varlen_func(
            q, k, v, 2, x.cu_seqlens_q, 32, q_v=q_v, **cache, **options
        )
    assert_matches({"out": out, "lse": lse}, x, causal=True, scale=0.07)
