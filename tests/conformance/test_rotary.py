"""Rotary embedding in the drop-in `flash_attn_with_kvcache`.

A call must equal one without it on rows that were turned beforehand, the caches bit for bit.
"""

import pytest
import torch

from fa_core import dispatch
from fa_core.backend import Rotary
from fa_core.compat import fa2, fa3

from .harness import LAYOUTS
from .harness.fp8 import FP8, assert_fp8_cache_matches, quantised
from .harness.kvcache import CACHES, assert_cache_matches, assert_same_tensors, cache_inputs, int32
from .harness.memory import fill_free_memory_with_nan
from .test_compile import CustomOpCalls
from .test_kvcache import LENGTHS, RAGGED

both_pairings = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


@pytest.fixture(autouse=True)
def on_this_backend(backend, chosen_config, monkeypatch):
    """The drop-ins have no `backend` argument."""
    plan_of, asked = dispatch.cached_plan, []

    def forced(problem, device, _):
        asked.append(problem)
        return plan_of(problem, device, backend.name)

    monkeypatch.setattr(dispatch, "cached_plan", forced)
    yield
    assert asked


@pytest.fixture
def fused(backend, monkeypatch):
    """On a GPU, PyTorch must turn no row."""
    if backend.device == "cuda":
        monkeypatch.setattr(Rotary, "turned", lambda *_: pytest.fail("rotary was not fused"))


def tables(inputs, rotary_dim, dtype=None):
    device, dtype = inputs.q.device, dtype or inputs.k.dtype
    frequencies = 100 ** -torch.linspace(0, 1, rotary_dim // 2, device=device)
    angles = torch.arange(inputs.capacity, device=device)[:, None] * frequencies
    return angles.cos().to(dtype), angles.sin().to(dtype)


def turned(x, cos, sin, interleaved):
    """`x` is `(rows, heads, dim)`, and the tables have one row for each of its own."""
    pair = torch.arange(cos.shape[1], device=x.device)
    first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    cos, sin, wide = cos.float()[:, None], sin.float()[:, None], x.float()
    a, b = wide[..., first], wide[..., second]
    wide[..., first], wide[..., second] = a * cos - b * sin, a * sin + b * cos
    return wide.to(x.dtype)


def turned_inputs(inputs, cos, sin, interleaved, causal, firsts):
    result = inputs.cloned()
    for rows, first in zip(inputs.rows(), firsts.tolist(), strict=True):
        for x, counts in ((result.q, causal), (result.k, True)):
            at = first + counts * torch.arange(len(x[rows]), device=x.device)
            x[rows] = turned(x[rows], cos[at], sin[at], interleaved)
    return result


def call(module, inputs, scales, **options):
    tensors = (inputs.q, inputs.k_cache, inputs.v_cache, inputs.k, inputs.v)
    options |= {"cache_seqlens": inputs.cache_seqlens, "return_softmax_lse": True}
    options |= {name.replace("scale", "descale"): x for name, x in scales.items()}
    if module is fa3:
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new"), inputs.cu_seqlens_q)
        options["page_table"] = inputs.page_table
    out, lse, *_ = module.flash_attn_with_kvcache(*tensors, **options)
    return {"out": out, "lse": lse}


def check_rotary(inputs, cos, sin, interleaved, *, module=fa3, causal=True, scales=None, **options):
    __tracebackhide__ = True
    scales, firsts = scales or {}, options.get("rotary_seqlens", inputs.cache_seqlens)
    expected = turned_inputs(inputs, cos, sin, interleaved, causal, firsts)
    rows = inputs._replace(k_cache=None, v_cache=None)
    rows_before = rows.cloned()
    fill_free_memory_with_nan(inputs.q.device)
    rotary = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
    results = call(module, inputs, scales, causal=causal, **rotary, **options)
    assert_same_tensors(rows, rows_before)
    judge = assert_fp8_cache_matches if inputs.k_cache.dtype == FP8 else assert_cache_matches
    judge(results, expected, inputs._replace(q=expected.q, k=expected.k), causal=causal, **scales)


@pytest.mark.memcheck
@both_pairings
@pytest.mark.parametrize("module", [fa2, fa3], ids=["fa2", "fa3"])
@pytest.mark.parametrize("rotary_dim", [16, 80, 128])
def test_decode(backend, fused, module, interleaved, rotary_dim):
    inputs = cache_inputs(backend, LENGTHS, dim=128)
    check_rotary(inputs, *tables(inputs, rotary_dim), interleaved, module=module)


@both_pairings
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(("seq_q", "new"), [(5, 5), (3, 40), (9, 2), (150, 150)])
def test_several_rows(backend, fused, interleaved, causal, seq_q, new):
    inputs = cache_inputs(backend, [20, 300], seq_q, new=new, capacity=460, dim=128)
    check_rotary(inputs, *tables(inputs, 64), interleaved, causal=causal, num_splits=1)


@pytest.mark.memcheck
@both_pairings
@pytest.mark.parametrize("num_splits", [0, 1])
def test_packed_rows_on_pages(backend, fused, interleaved, num_splits):
    inputs = cache_inputs(backend, LENGTHS, RAGGED, page_size=16, dim=128)
    check_rotary(inputs, *tables(inputs, 96), interleaved, num_splits=num_splits)


@pytest.mark.memcheck
@both_pairings
@pytest.mark.parametrize(("seq_q", "page_size"), [(2, None), (RAGGED, 16)], ids=["dense", "paged"])
def test_an_fp8_cache(backend, fused, interleaved, seq_q, page_size):
    inputs, scales = quantised(cache_inputs(backend, LENGTHS, seq_q, page_size=page_size, dim=128))
    check_rotary(inputs, *tables(inputs, 64), interleaved, scales=scales, num_splits=1)


@both_pairings
def test_tables_in_fp32_and_positions_of_their_own(backend, fused, interleaved):
    inputs = cache_inputs(backend, [0, 90, 300], 3, dim=128)
    firsts = int32(backend, [250, 0, 7])
    check_rotary(inputs, *tables(inputs, 128, torch.float32), interleaved, rotary_seqlens=firsts)


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", ["offset_1", "every_other_head", "heads_before_tokens"])
def test_layouts_of_the_rows(backend, fused, layout):
    inputs = cache_inputs(backend, [3, 150], 2, dim=128).map(LAYOUTS[layout], ("q", "k", "v"))
    check_rotary(inputs, *tables(inputs, 64), interleaved=False)


@both_pairings
@pytest.mark.parametrize(
    ("rotary_dim", "layout"), [(6, "contiguous"), (64, "offset_1"), (64, "every_other_element")]
)
def test_tables_that_a_kernel_cannot_read(backend, interleaved, rotary_dim, layout):
    inputs = cache_inputs(backend, [3, 150], 2, dim=128)
    check_rotary(inputs, *map(LAYOUTS[layout], tables(inputs, rotary_dim)), interleaved)


def test_opcheck(backend):
    inputs = cache_inputs(backend, [3, 150], 2, dim=128).map(torch.nan_to_num, CACHES)
    cos, sin = tables(inputs, 64)
    with CustomOpCalls() as recorder:
        call(fa3, inputs, {}, rotary_cos=cos, rotary_sin=sin)
    ((op, args, kwargs),) = recorder.calls
    assert op is torch.ops.fa_core.rotate_and_attend.default
    assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}
