"""Position biases, and dense masks that are more than one interval a row."""

import pytest
import torch
import transformers

from fa_core.integrations.transformers import checks

from .families import build, language_model
from .harness import DEVICE, DTYPE, VOCABULARY, check, padding_mask, tokens, variant, with_gradients
from .test_compile import BACKEND
from .test_generate import generate
from .test_masks import CAUSAL, PREFIX_LM, SEQ, additive, with_a_gap, with_mask

on_the_backend = pytest.mark.usefixtures("ran_on_the_expected_backend")

NOISE = torch.randn(2, 1, SEQ, SEQ, generator=torch.Generator().manual_seed(3)).to(DEVICE)


@pytest.fixture
def qwen2():
    return language_model("qwen2", num_hidden_layers=1)


@on_the_backend
@pytest.mark.parametrize(
    "visible", [with_a_gap(), torch.cat([CAUSAL, PREFIX_LM] * 14, 1)], ids=["gap", "heads"]
)
def test_a_boolean_mask(qwen2, visible, calls):
    check(qwen2, with_mask(lambda _: visible), with_mask(lambda dtype: additive(visible, dtype)))
    assert calls[0]["key_range"][0, :, 1].tolist() == [
        max(row.nonzero()[:, 1].tolist()) + 1 for row in visible[0].transpose(0, 1)
    ]


@on_the_backend
@pytest.mark.parametrize("values", [NOISE, 0 * NOISE], ids=["noise", "zeros"])
def test_an_additive_mask_gets_its_gradient(qwen2, values):
    def run(model):
        mask = (values + additive(CAUSAL, hidden=-1e4)).bfloat16().to(model.dtype).requires_grad_()
        return {**with_mask(lambda _: mask)(model), "mask": mask.grad}

    check(qwen2, run)


@on_the_backend
def test_low_values_hide_only_beside_higher_ones(qwen2, calls):
    mask = additive(CAUSAL, DTYPE)
    mask[..., -1, :] = -9100
    mask[..., -1, 5] = -8900
    variant(qwen2, "fa_core")(tokens(1, SEQ), mask.requires_grad_())
    assert calls[0]["key_range"][0, -2:].tolist() == [[0, SEQ - 1], [0, SEQ]]


@on_the_backend
@torch.no_grad()
def test_a_compiled_graph_takes_any_dense_mask(qwen2):
    def logits(model, mask):
        return {"logits": model(tokens(2, SEQ), mask, use_cache=False).logits}

    def run(model):
        torch.compiler.reset()
        compiled = torch.compile(model, fullgraph=True, backend=BACKEND)
        logits(compiled, CAUSAL.clone())
        with torch.compiler.set_stance("fail_on_recompile"):
            return logits(compiled, with_a_gap())

    check(qwen2, run, lambda model: logits(model, additive(with_a_gap(), model.dtype)))


def test_a_capture_repeats_the_choice_of_its_warm_up(qwen2, calls, monkeypatch):
    model = variant(qwen2, "fa_core")

    def captured(warm_up, mask):
        model(tokens(1, SEQ), warm_up)
        with monkeypatch.context() as patch:
            patch.setattr(checks, "is_capturing", lambda tensor: True)
            return model(tokens(1, SEQ), mask).logits

    assert captured(with_a_gap(), CAUSAL).isfinite().all()
    assert calls[-1]["bias"] is not None
    assert captured(CAUSAL, PREFIX_LM).isfinite().all()
    assert calls[-1]["bias"] is None
    assert captured(CAUSAL, with_a_gap()).isnan().all()


@pytest.fixture(scope="module")
def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=32,
        d_ff=16,
        num_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
        eos_token_id=None,
    )
    model = build(transformers.T5ForConditionalGeneration, config)
    for name, parameter in model.named_parameters():
        if "relative_attention_bias" in name:
            torch.nn.init.normal_(parameter)
    return model


@on_the_backend
def test_t5_trains_its_position_bias(t5, calls):
    inputs = (tokens(2, SEQ), padding_mask([SEQ, 7], "right"), tokens(2, SEQ + 2))

    def run(model):
        results = with_gradients(model, model(*inputs).logits)
        assert sum("relative_attention_bias" in name for name in results) == 2
        return results

    check(t5, run)
    assert len(calls) == 6


@on_the_backend
@pytest.mark.parametrize("boolean", [True, False])
def test_a_position_bias_beside_a_dense_mask(t5, boolean):
    def run(model, boolean=False):
        mask = with_a_gap() if boolean else additive(with_a_gap(), model.dtype)
        return with_gradients(model, model(tokens(2, SEQ), mask).last_hidden_state)

    check(t5.encoder, lambda model: run(model, boolean), run)


@on_the_backend
def test_a_position_bias_beside_padding_with_gaps(t5):
    mask = padding_mask([SEQ, 7], "right")
    mask[:, 2:4] = 0
    inputs = (tokens(2, SEQ), mask, tokens(2, 5))
    check(t5, lambda model: with_gradients(model, model(*inputs).logits))


@on_the_backend
def test_t5_generates(t5):
    mask = padding_mask([SEQ, 7], "right")
    check(t5, lambda model: generate(model, tokens(2, SEQ), 3, attention_mask=mask))
