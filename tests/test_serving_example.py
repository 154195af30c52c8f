"""examples/continuous_batching.py. On a GPU that includes its CUDA graph."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch

import fa_core as fa

SCRIPT = Path(__file__).parents[1] / "examples" / "continuous_batching.py"
ON_GPU = torch.cuda.is_available()


@pytest.fixture
def example():
    return runpy.run_path(str(SCRIPT))


def expected_backend():
    if not ON_GPU:
        return "reference"
    return "sm90" if torch.cuda.get_device_capability() == (9, 0) else "sm120"


def test_it_serves_mixed_steps_with_one_shape_of_call(example, monkeypatch, capsys):
    calls, attend = [], fa.attention_with_kvcache

    def recording(q, k_cache, v_cache, cache_seqlens, *, k, v, **options):
        choice = fa.explain(q, k_cache, v_cache, cache_seqlens=cache_seqlens, **options)
        calls.append((choice.backend, len(q), len(cache_seqlens)))
        return attend(q, k_cache, v_cache, cache_seqlens, k=k, v=v, **options)

    monkeypatch.setattr(fa, "attention_with_kvcache", recording)
    status = example["main"]()
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert printed.count("largest error") == 8
    assert set(calls) == {(expected_backend(), example["BUDGET"], example["SLOTS"])}
    # With a graph, Python makes the calls only to warm up and to capture.
    assert (len(calls) == 2 * example["LAYERS"]) == ON_GPU
    steps = [json.loads(counts) for counts in re.findall(r"request: (.*)", printed)]
    assert any(1 in counts and sum(counts) == example["BUDGET"] for counts in steps)


def sees_the_future(options):
    return {"causal": False}


def misses_the_first_key(options):
    key_range = torch.ones(len(options["k"]), 2, dtype=torch.int32, device=options["k"].device)
    key_range[:, 1].fill_(1 << 20)
    return {"key_range": key_range}


def shares_a_page(options):
    table = options["page_table"].clone()
    table[:, 0].zero_()
    return {"page_table": table}


@pytest.mark.parametrize("fault", [sees_the_future, misses_the_first_key, shares_a_page])
def test_its_check_finds_wrong_attention(example, fault, monkeypatch, capsys):
    attend = fa.attention_with_kvcache

    def faulty(*tensors, **options):
        return attend(*tensors, **options | fault(options))

    monkeypatch.setattr(fa, "attention_with_kvcache", faulty)
    assert example["main"]() == 1
    assert "FAILED" in capsys.readouterr().out
