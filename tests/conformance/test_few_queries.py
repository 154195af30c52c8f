"""Plain attention without gradients splits the keys when there are few queries."""

import importlib

import pytest
import torch

from fa_core.backend.compiler import loaded_kernel_count

from .harness import (
    LAYOUTS,
    assert_identical,
    assert_matches,
    attend,
    boundaries,
    dense_inputs,
    packed_inputs,
    with_key_range,
    with_sinks,
)

pytestmark = pytest.mark.needs("kernels")


@pytest.fixture
def split_calls(backend, monkeypatch):
    plan_type = importlib.import_module(f"{backend.package}._toolkit.decode.plan").KvCachePlan
    calls, launcher_for = [], plan_type.launcher_for

    def recording(plan, call):
        calls.append(call)
        return launcher_for(plan, call)

    monkeypatch.setattr(plan_type, "launcher_for", recording)
    return calls


def infer(backend, inputs, **options):
    return dict(zip(("out", "lse"), attend(backend.name, inputs, **options), strict=True))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "kv_heads", "splits"),
    [
        (1, 1, 9001, 32, 8, True),
        (70, 16, 512, 8, 2, True),
        (1, 200, 5000, 4, 4, True),
        (2, 1, 511, 4, 2, False),
        (1, 200, 1000, 4, 4, False),
        (40, 100, 1000, 4, 2, False),
    ],
)
def test_which_sizes_split(backend, split_calls, batch, queries, keys, heads, kv_heads, splits):
    inputs = dense_inputs(backend, batch, queries, keys, heads=heads, kv_heads=kv_heads)
    assert_matches(infer(backend, inputs, causal=True), inputs, causal=True)
    assert len(split_calls) == splits


@pytest.mark.parametrize(
    "options",
    [{}, {"window": (700, 1)}, {"causal": True, "scale": -0.2}, {"softcap": 5.0}],
    ids=str,
)
def test_options(backend, split_calls, options):
    inputs = dense_inputs(backend, 2, 5, 3000)
    assert_matches(infer(backend, inputs, **options), inputs, **options)
    assert split_calls


def test_every_operand_at_an_odd_head_dim(backend, split_calls):
    inputs = with_sinks(dense_inputs(backend, 2, 5, 1500, dim=100, dim_v=36))
    inputs = with_key_range(inputs, "scattered")._replace(
        bias=inputs.k[:, None, None, :, 0, 0].contiguous(),
        alibi_slopes=torch.linspace(0.001, 0.01, 4, device=backend.device),
    )
    assert_matches(infer(backend, inputs, causal=True), inputs, causal=True)
    assert split_calls


@pytest.mark.parametrize(
    ("queries", "keys", "splits"),
    [
        ([1, 0, 3, 1], [9001, 40, 0, 700], True),
        ([100, 1], [3000, 1], True),
        ([100, 100], [500, 500], False),
    ],
)
def test_packed_sequences(backend, split_calls, monkeypatch, queries, keys, splits):
    monkeypatch.setattr(f"{backend.package}._toolkit.decode.split_kv.PREFILL_IDLE_FACTOR", 3)
    bounds = boundaries(queries), [5 + x for x in boundaries(keys)]
    inputs = packed_inputs(backend, *bounds, total_q=sum(queries) + 2)
    assert_matches(infer(backend, inputs, causal=True), inputs, causal=True)
    assert len(split_calls) == splits


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, split_calls, layout):
    inputs = dense_inputs(backend, 2, 3, 700).map(LAYOUTS[layout])
    assert_matches(infer(backend, inputs), inputs)
    assert split_calls


@pytest.mark.parametrize("queries", [1, 100])
def test_a_deterministic_result_does_not_depend_on_the_batch(backend, queries):
    inputs = dense_inputs(backend, 20, queries, 4000)
    together = infer(backend, inputs, deterministic=True)
    alone = infer(backend, inputs.map(lambda tensor: tensor[:1]), deterministic=True)
    assert_identical(alone, {name: result[:1] for name, result in together.items()})


def test_decoding_after_a_prompt_compiles_nothing(backend, split_calls):
    infer(backend, dense_inputs(backend, 1, 600, dim=24))
    loaded = loaded_kernel_count()
    infer(backend, dense_inputs(backend, 1, 1, 601, dim=24))
    assert (len(split_calls), loaded_kernel_count()) == (1, loaded)
