import math

import numpy as np
import pytest
import torch

import fa_core as fa

from .helpers import dense, int32, packed

Z = torch.zeros

WRONG_DENSE = [
    ({"q": [1.0]}, TypeError, "q must be a tensor, got list"),
    ({"v": None}, TypeError, "v must be a tensor, got NoneType"),
    ({"q": Z(5, 4, 8)}, ValueError, r"q must have 4 dimensions .* \(5, 4, 8\)"),
    ({"q": Z(2, 5, 4, 8).long()}, TypeError, "q must have a floating-point dtype, got torch.int64"),
    ({"k": Z(2, 7, 2, 8).half()}, TypeError, "k must .* torch.float32, got torch.float16"),
    ({"v": Z(2, 7, 2, 6).double()}, TypeError, "v must .* torch.float32, got torch.float64"),
    ({"k": Z(2, 7, 2, 8, device="meta")}, ValueError, "k must be on q's device, cpu, got meta"),
    ({"k": Z(1, 7, 2, 8)}, ValueError, "k must have q's batch size, 2, got 1"),
    ({"k": Z(2, 7, 2, 9)}, ValueError, "k must have q's head dim, 8, got 9"),
    ({"v": Z(1, 7, 2, 6)}, ValueError, r"v must have k's shape .* got \(1, 7, 2, 6\)"),
    ({"v": Z(2, 6, 2, 6)}, ValueError, "v must have k's shape"),
    ({"v": Z(2, 7, 1, 6)}, ValueError, "v must have k's shape"),
    ({"v": Z(2, 7, 2, 0)}, ValueError, "v must have a head dim of at least 1, got 0"),
    ({"q": Z(2, 5, 3, 8)}, ValueError, "k must .* heads that divides q's 3, got 2"),
    ({"k": Z(2, 7, 0, 8), "v": Z(2, 7, 0, 6)}, ValueError, "divides q's 4, got 0"),
    ({"causal": torch.tensor(True)}, TypeError, "causal must be True or False, got Tensor"),
    ({"deterministic": "no"}, TypeError, "deterministic must be True or False, got str"),
    ({"window": 3}, TypeError, "window must be a pair .* got int"),
    ({"window": (1, 2, 3)}, ValueError, "window must be a pair .* got 3 values"),
    ({"window": (1.5, 0)}, TypeError, "window must hold integers or None, got float"),
    ({"scale": torch.tensor(1.0)}, TypeError, "scale must be a number or None, got Tensor"),
    ({"scale": math.nan}, ValueError, "scale must be finite, got nan"),
    ({"softcap": math.inf}, ValueError, "softcap must be finite, got inf"),
    ({"softcap": 0}, ValueError, "softcap must be positive, or None"),
    ({"softcap": -1.0}, ValueError, "softcap must be positive.* got -1.0"),
    ({"key_range": Z(2, 5, 2)}, TypeError, "key_range must have an integer dtype"),
    ({"key_range": Z(5, 2).int()}, ValueError, r"key_range must have shape \(2, 5, 2\)"),
    ({"sinks": Z(2)}, ValueError, r"sinks must have shape \(4,\).* got \(2,\)"),
    ({"sinks": Z(4).int()}, TypeError, "sinks must have a floating-point dtype"),
    ({"sinks": Z(4, device="meta")}, ValueError, "sinks must be on q's device"),
    ({"backend": 90}, TypeError, "backend must be a string or None, got int"),
]

WRONG_PACKED = [
    ({"k": Z(1, 14, 2, 8)}, ValueError, r"k must have 3 dimensions \(total, heads, dim\)"),
    ({"v": Z(13, 2, 6)}, ValueError, "v must have k's shape"),
    ({"cu_seqlens_q": [0, 12]}, TypeError, "cu_seqlens_q must be a tensor, got list"),
    ({"cu_seqlens_k": None}, TypeError, "cu_seqlens_k must be a tensor, got NoneType"),
    ({"cu_seqlens_k": Z(2)}, TypeError, "cu_seqlens_k must have an integer dtype"),
    ({"cu_seqlens_q": int32()}, ValueError, r"cu_seqlens_q must have shape \(sequences \+ 1,\)"),
    ({"cu_seqlens_q": Z(1, 2).int()}, ValueError, r"cu_seqlens_q must .* got \(1, 2\)"),
    ({"cu_seqlens_k": int32(0, 4, 14)}, ValueError, "as many entries as cu_seqlens_q, 2, got 3"),
    ({"cu_seqlens_q": int32(0, 12).to("meta")}, ValueError, "cu_seqlens_q must be on q's device"),
    ({"key_range": Z(14, 2).int()}, ValueError, r"key_range must have shape \(12, 2\)"),
]


@pytest.mark.parametrize("function", [fa.attention, fa.explain])
@pytest.mark.parametrize(("change", "error", "message"), WRONG_DENSE)
def test_a_wrong_dense_call_names_the_argument(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**dict(zip("qkv", dense(), strict=True)) | change)


@pytest.mark.parametrize("function", [fa.attention_varlen, fa.explain])
@pytest.mark.parametrize(("change", "error", "message"), WRONG_PACKED)
def test_a_wrong_packed_call_names_the_argument(function, change, error, message):
    lengths = {"cu_seqlens_q": int32(0, 12), "cu_seqlens_k": int32(0, 14)}
    with pytest.raises(error, match=message):
        function(**dict(zip("qkv", packed(), strict=True)) | lengths | change)


def test_numpy_numbers_are_numbers():
    inputs = dense()
    expected = fa.attention(*inputs, window=(2, 1), scale=0.5, softcap=3.0)
    actual = fa.attention(*inputs, window=[np.int64(2), 1], scale=np.float32(0.5), softcap=3)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("cu_seqlens_k", "message"),
    [
        (int32(0, 9, 5), r"cu_seqlens_k must not decrease.* from 9 to 5 at cu_seqlens_k\[2\]"),
        (int32(0, 5, 15), r"cu_seqlens_k must not run past .* 14 rows.* is 15"),
        (int32(-1, 5, 14), r"cu_seqlens_k must not be negative.*\[0\] is -1"),
        (torch.tensor([0, 5, 2**32 + 6]), "is 4294967302"),
    ],
)
def test_bad_lengths_are_named_only_on_request(monkeypatch, cu_seqlens_k, message):
    inputs = (*packed(), int32(0, 5, 12), cu_seqlens_k)
    monkeypatch.setenv("FA_CHECK_INPUTS", "0")
    assert fa.attention_varlen(*inputs).isfinite().all()
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    with pytest.raises(ValueError, match=message):
        fa.attention_varlen(*inputs)


def test_padding_and_empty_sequences_pass_the_check(monkeypatch):
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    out = fa.attention_varlen(*packed(), int32(1, 1, 9), int32(0, 5, 14))
    assert out[1:9].all()


def test_autocast_casts_q_k_and_v_but_not_the_sinks(spy):
    q, k, v = dense(requires_grad=True)
    sinks = torch.randn(4)
    with torch.autocast("cpu", torch.bfloat16):
        out = fa.attention(q, k, v.half(), sinks=sinks)
        out.sum().backward()
    assert torch.equal(spy.forwards[0].sinks, sinks)
    assert q.grad.dtype == torch.float32
    assert torch.equal(
        out, fa.attention(q.bfloat16(), k.bfloat16(), v.half().bfloat16(), sinks=sinks)
    )


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu", torch.bfloat16):
        out, lse = fa.attention(*dense(dtype=torch.float64), return_lse=True)
    assert out.dtype == lse.dtype == torch.float64


def test_numpys_bool_is_told_from_pythons():
    with pytest.raises(TypeError, match=r"causal must be True or False, got numpy\.bool"):
        fa.attention(*dense(), causal=np.True_)
