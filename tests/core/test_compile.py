import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fa_core as fa

from .helpers import dense, int32, packed


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def assert_same_as_eager(compiled, function, *arguments):
    leaves = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]

    def results(f):
        out = f(*arguments)
        return out, torch.autograd.grad(out.square().sum(), leaves)

    torch.testing.assert_close(results(compiled), results(function))


def test_dynamic_sizes_and_windows_share_one_graph(counter):
    def function(q, k, v, key_range, sinks, left):
        options = {"window": (left, None), "softcap": 5.0, "scale": 0.3, "return_lse": True}
        out, lse = fa.attention(q, k, v, causal=True, key_range=key_range, sinks=sinks, **options)
        return out * lse.mT[..., None]

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for batch, seq_q, seq_k, heads, dim, left in [(3, 5, 7, 4, 8, 9), (5, 11, 17, 6, 16, 3)]:
        qkv = dense(seq_q, seq_k, batch=batch, heads=heads, dim=dim, dim_v=10, requires_grad=True)
        key_range = torch.tensor([1, 12]).repeat(batch, seq_q, 1)
        sinks = torch.randn(heads, requires_grad=True)
        assert_same_as_eager(compiled, function, *qkv, key_range, sinks, left)
    assert counter.frame_count == 1


def test_numbers_that_change_are_not_baked_in(counter):
    def function(q, k, v, scale, softcap, left):
        options = {"window": (left, k.shape[1] // 4), "causal": q.shape[1] > 5, "softcap": softcap}
        return fa.attention(q, k, v, scale=scale * q.shape[-1] ** -0.5, **options)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for seq_q, dim, *numbers in [(5, 8, 1.0, 2.0, 3), (6, 8, 0.5, 1.0, -1), (6, 12, 0.5, 1.0, 0)]:
        qkv = dense(seq_q, dim=dim, requires_grad=True)
        assert_same_as_eager(compiled, function, *qkv, *numbers)


def test_one_tensor_as_both_cu_seqlens(counter):
    def function(q, k, v, lengths):
        return fa.attention_varlen(q, k, v, lengths, lengths, max_seqlen_q=lengths.diff().max())

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for total, lengths in [(12, int32(0, 5, 12)), (20, int32(0, 3, 3, 9, 18))]:
        assert_same_as_eager(compiled, function, *packed(total, total, requires_grad=True), lengths)
    assert counter.frame_count == 1


def test_inductor_compiles_autocast_and_merging():
    def function(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            halves = zip(k.chunk(2, dim=1), v.chunk(2, dim=1), strict=True)
            parts = [fa.attention(q, *half, return_lse=True) for half in halves]
        return fa.merge_attention([out.float() for out, _ in parts], [lse for _, lse in parts])[0]

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True)
    assert_same_as_eager(compiled, function, *dense(requires_grad=True))


def test_a_compiled_backward_gets_no_dlse_if_lse_is_unused(counter, spy):
    compiled = torch.compile(fa.attention, fullgraph=True, backend=counter)
    compiled(*dense(requires_grad=True)).sum().backward()
    assert spy.problems[0].has("backward")
    assert spy.backwards[0].dlse is None


def test_the_input_check_is_read_when_the_graph_runs(counter, monkeypatch):
    compiled = torch.compile(fa.attention_varlen, fullgraph=True, backend=counter)
    inputs = (*packed(), int32(0, 99), int32(0, 14))
    monkeypatch.delenv("FA_CHECK_INPUTS", raising=False)
    compiled(*inputs)
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    with pytest.raises(ValueError, match="cu_seqlens_q must not run past"):
        compiled(*inputs)


def test_a_program_exported_for_inference_can_be_trained():
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return fa.attention(q, k, v, causal=True)

    exported = torch.export.export(Model(), tuple(dense())).module()
    assert_same_as_eager(exported, Model(), *dense(requires_grad=True))
