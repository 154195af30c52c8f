"""Which `position_ids` mark a packing, and what becomes of one that cannot be kept apart."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import Barrier

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from fa_core.integrations.transformers import calls, packing, register

from .families import SMALL, build, heads, language_model
from .harness import (
    DEVICE,
    boundaries,
    check,
    one_by_one,
    positions,
    tokens,
    variant,
    with_gradients,
)

on_the_backend = pytest.mark.usefixtures("ran_on_the_expected_backend")

NO_PACKING = {
    "pairs": [0, 0, 1, 1, 2, 2, 3, 3],
    "shuffled": [3, 0, 6, 1, 2, 7, 5, 4],
    "zeros": [0] * 8,
    "restart_above_the_lowest": [0, 1, 2, 3, 2, 3, 4, 5],
    "a_run_that_skips": [0, 1, 2, 0, 1, 3, 4, 5],
}


def starts_by_the_rule(row):
    real = [(place, position) for place, (position, is_real) in enumerate(row) if is_real]
    breaks = [now for before, now in pairwise(real) if now[1] != before[1] + 1]
    lowest = min((position for _, position in real), default=0)
    is_packing = all(position == lowest for _, position in breaks) and len(breaks) + 1 < len(real)
    return [place for place, _ in breaks] if is_packing else []


TOKEN = st.tuples(st.integers(0, 2), st.sampled_from([True, True, True, False]))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.lists(TOKEN, min_size=5, max_size=5), min_size=1, max_size=3))
def test_the_rule_holds_row_by_row(rows):
    position_ids, is_real = torch.tensor(rows, device=DEVICE).unbind(-1)
    starts = packing.find_starts(len(rows), 5, position_ids, {}, is_real)
    assert [row.nonzero()[:, 0].tolist() for row in starts] == list(map(starts_by_the_rule, rows))


def with_positions(position_ids):
    input_ids = tokens(*position_ids.shape)
    inputs = {"position_ids": position_ids, "attention_mask": torch.ones_like(input_ids)}
    return lambda model: with_gradients(model, model(input_ids, **inputs).logits)


@on_the_backend
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_positions_that_are_no_packing(family):
    position_ids = torch.tensor(list(NO_PACKING.values()), device=DEVICE)
    check(language_model(family), with_positions(position_ids))


@on_the_backend
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_packing_by_positions_can_be_turned_off(family, monkeypatch):
    monkeypatch.setattr(packing, "by_positions", True)  # so that it is restored
    register(packing_by_positions=False)
    register()  # keeps the setting
    check(language_model(family), with_positions(positions([5, 7])))

    def by_boundaries(model):
        return with_gradients(model, model(tokens(1, 12), cu_seq_lens_q=boundaries([5, 7])).logits)

    check(language_model(family), by_boundaries, one_by_one(tokens(1, 12), [5, 7]))


@pytest.fixture(scope="module")
def distilbert():
    """It passes `position_ids` to neither its mask nor its attention."""
    config = transformers.DistilBertConfig(
        vocab_size=SMALL["vocab_size"],
        dim=128,
        n_heads=2,
        n_layers=1,
        hidden_dim=16,
        initializer_range=0.15,
        dropout=0.0,
        attention_dropout=0.0,
    )
    model = build(transformers.DistilBertForMaskedLM, config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith("k_lin.bias"))  # the softmax cancels it
    return model


@on_the_backend
@pytest.mark.parametrize("mode", ["plain", "checkpointed", "compiled", "graph_break"])
def test_the_mask_carries_a_packing_that_the_model_drops(distilbert, mode):
    def run(model):
        torch.compiler.reset()
        forward = model
        if mode == "checkpointed":
            model.train().gradient_checkpointing_enable()
        elif mode == "compiled":
            forward = torch.compile(model, fullgraph=True, backend="aot_eager")
        elif mode == "graph_break":
            layer = model.distilbert.transformer.layer[0]
            layer.register_forward_pre_hook(lambda *inputs: torch._dynamo.graph_break())
            forward = torch.compile(model, backend="aot_eager")
        return with_gradients(model, forward(tokens(1, 12), position_ids=positions([5, 7])).logits)

    check(distilbert, run, one_by_one(tokens(1, 12), [5, 7]))


@torch.no_grad()
def test_threads_keep_their_own_packings(distilbert):
    model, both_have_begun = variant(distilbert, "fa_core"), Barrier(2, timeout=60)

    def logits(lengths):
        return model(tokens(1, 12), position_ids=positions(lengths)).logits

    def wait(module, inputs):
        both_have_begun.wait()

    packings = ([5, 7], [9, 3])
    expected = [logits(lengths) for lengths in packings]
    model.distilbert.embeddings.register_forward_pre_hook(wait)
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(logits, packings)), expected)


def test_a_failed_call_is_forgotten(distilbert):
    with pytest.raises(ValueError, match="exactly one of"):
        variant(distilbert, "fa_core")(position_ids=positions([5, 7]))
    assert calls.current() is None


@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens_q"])
def test_another_hybrid_refuses_a_packing(marks):
    layers = {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}
    config = transformers.Lfm2Config(**{**SMALL, **heads(2, 2, 64), **layers})
    model = variant(build(transformers.Lfm2ForCausalLM, config), "fa_core")
    mark = positions if marks == "position_ids" else boundaries
    assert model(tokens(1, 12), **{marks: mark([12])}).logits.isfinite().all()
    with pytest.raises(ValueError, match="cannot keep packed sequences apart in Lfm2"):
        model(tokens(1, 12), **{marks: mark([5, 7])})
