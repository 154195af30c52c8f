"""What is particular to the reference. Its results are checked in tests/conformance."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fa_core as fa
from fa_core.backend import Call
from fa_core.reference import groups
from fa_core.reference.plan import ReferencePlan

from .helpers import dense, int32, packed, run_python

DOUBLE = {"dtype": torch.float64, "requires_grad": True}


@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "softcap": 1.5}, {"window": (1, 2), "scale": -0.7}]
)
def test_gradcheck_dense(options):
    key_range = torch.randint(-2, 5, (1, 5, 2)) + torch.tensor([0, 3])

    def function(q, k, v, sinks):
        return fa.attention(q, k, v, key_range=key_range, sinks=sinks, return_lse=True, **options)

    qkv = dense(5, 4, batch=1, dim=3, dim_v=2, **DOUBLE)
    assert torch.autograd.gradcheck(function, (*qkv, torch.randn(4, **DOUBLE)), fast_mode=True)


def test_gradcheck_packed_with_empty_sequences_and_padding():
    lengths = (int32(1, 3, 3, 6, 8, 11), int32(0, 3, 5, 7, 7, 13))

    def function(q, k, v, sinks):
        out, lse = fa.attention_varlen(q, k, v, *lengths, causal=True, sinks=sinks, return_lse=True)
        return out, lse.exp()

    inputs = (*packed(**DOUBLE), torch.randn(4, **DOUBLE))
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("budget", [1, 1 << 22])
def test_a_group_of_packed_sequences_equals_each_alone(monkeypatch, budget):
    monkeypatch.setattr(groups, "_SCORE_BUDGET", budget)
    q, k, v = packed(600, 560, **DOUBLE)
    cuts_q, cuts_k = (0, 130, 380, 600), (0, 250, 390, 560)
    together = fa.attention_varlen(q, k, v, int32(*cuts_q), int32(*cuts_k), window=(20, 3))
    parts = zip(
        q.tensor_split(cuts_q[1:-1]),
        k.tensor_split(cuts_k[1:-1]),
        v.tensor_split(cuts_k[1:-1]),
        strict=True,
    )
    alone = torch.cat([fa.attention(*(x[None] for x in qkv), window=(20, 3))[0] for qkv in parts])
    torch.testing.assert_close(together, alone)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), (q, k, v)) for out in (together, alone))
    )


def test_a_sink_of_minus_infinity_is_no_sink():
    inputs = dense(7, 5)
    sinks = torch.full((4,), -math.inf, requires_grad=True)
    out, lse = fa.attention(*inputs, causal=True, sinks=sinks, return_lse=True)
    torch.testing.assert_close((out, lse), fa.attention(*inputs, causal=True, return_lse=True))
    (out.sum() + lse.sum()).backward()
    assert sinks.grad.tolist() == [0, 0, 0, 0]


def test_the_operation_count_does_not_follow_the_sequence_count():
    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **kwargs or {})

    def operations(sequences):
        lengths = torch.arange(sequences + 1, dtype=torch.int32) * 4
        qkv = packed(4 * sequences, 4 * sequences)
        call = Call(*qkv, scale=1.0, window_right=0, cu_seqlens_q=lengths, cu_seqlens_k=lengths)
        with Counter() as counter:
            ReferencePlan(torch.float32).forward(call)
        return counter.count

    assert operations(5000) == operations(5)


def test_memory_is_far_below_the_square_of_the_sequence():
    seq = 16384
    code = f"""
import pathlib, torch, fa_core
def peak_kib_after(seq):
    q = torch.randn(1, seq, 1, 8, requires_grad=True)
    fa_core.attention(q, q, q, causal=True).sum().backward()
    # Unlike ru_maxrss, this does not start from the parent's peak.
    return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
print(-peak_kib_after(256) + peak_kib_after({seq}))
"""
    score_matrix_bytes = 4 * seq * seq
    assert int(run_python(code)) * 1024 < score_matrix_bytes / 5
