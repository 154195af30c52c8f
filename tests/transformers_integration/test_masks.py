"""A user's own masks, and what is refused."""

import pytest
import torch
import transformers
from transformers import masking_utils

from fa_core.integrations.transformers import masks

from .families import SMALL, build, language_model
from .harness import (
    DEVICE,
    boundaries,
    check,
    one_by_one,
    padding_mask,
    positions,
    sequence_numbers,
    tokens,
    variant,
    with_gradients,
)

SEQ = 12
CAUSAL = torch.ones(1, 1, SEQ, SEQ, dtype=torch.bool, device=DEVICE).tril()
PREFIX_LM = CAUSAL | (torch.arange(SEQ, device=DEVICE) < 5)

on_the_backend = pytest.mark.usefixtures("ran_on_the_expected_backend")


def additive(visible, dtype=torch.float32, hidden=-torch.inf):
    return torch.where(visible, 0, hidden).to(dtype)


def with_mask(mask_for, **inputs):
    def run(model):
        logits = model(tokens(2, SEQ), attention_mask=mask_for(model.dtype), **inputs).logits
        return with_gradients(model, logits)

    return run


@on_the_backend
@pytest.mark.parametrize(
    "form",
    [
        pytest.param(lambda dtype: PREFIX_LM, id="boolean"),
        pytest.param(lambda dtype: additive(PREFIX_LM, dtype), id="infinity"),
        pytest.param(lambda dtype: additive(PREFIX_LM, dtype, -1e4), id="ten_thousand"),
        pytest.param(lambda dtype: PREFIX_LM.expand(2, 28, -1, -1), id="for_each_head"),
    ],
)
def test_a_dense_mask_overrides_causality_and_positions(form):
    inputs = {"position_ids": positions([7, 5])}
    stock = with_mask(lambda dtype: additive(PREFIX_LM, dtype), **inputs)
    check(language_model("qwen2"), with_mask(form, **inputs), stock)


@on_the_backend
def test_a_dense_mask_with_one_row_for_all_queries():
    visible = padding_mask([SEQ, 7], "right").bool()[:, None, None]
    check(language_model("qwen2"), with_mask(lambda dtype: additive(visible, dtype)))


@on_the_backend
def test_a_block_diagonal_mask_reaches_the_linear_layers():
    lengths = (5, 1, 6)
    numbers = sequence_numbers(lengths)
    run = with_mask(lambda dtype: CAUSAL & (numbers == numbers.T))
    check(language_model("qwen3_5"), run, one_by_one(tokens(2, SEQ), 2 * lengths))


@on_the_backend
def test_a_mask_that_is_read_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(masks, "_ELEMENTS_AT_ONCE", 5 * 2 * SEQ)
    check(language_model("gemma2"), with_mask(lambda dtype: None))


@on_the_backend
def test_an_encoder_and_cross_attention():
    config = transformers.BartConfig(
        vocab_size=SMALL["vocab_size"],
        d_model=128,
        init_std=0.1,
        **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    )
    inputs = (tokens(2, SEQ), padding_mask([SEQ, 7], "right"), tokens(2, 5))
    model = build(transformers.BartForConditionalGeneration, config)
    check(model, lambda model: {"logits": model(*inputs).logits})


@pytest.fixture
def qwen2():
    return variant(language_model("qwen2"), "fa_core")


def with_a_gap():
    mask = CAUSAL.clone()
    mask[..., 9, 4] = False
    return mask


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (with_a_gap(), ValueError, "must be consecutive"),
        (additive(CAUSAL, hidden=-2.0), ValueError, "no attention bias"),
        (additive(CAUSAL, hidden=torch.nan), ValueError, "no attention bias"),
        (CAUSAL.float(), ValueError, "no attention bias"),
        (additive(CAUSAL).requires_grad_(), ValueError, "takes no gradient"),
        (torch.cat([CAUSAL, PREFIX_LM] * 14, 1), ValueError, "the same for all heads"),
        (CAUSAL.long(), TypeError, "boolean or additive"),
        (CAUSAL[..., 1:], ValueError, r"\(1, 28, 12, 12\).* got \(1, 1, 12, 11\)"),
    ],
)
def test_a_dense_mask_that_cannot_be_honoured(qwen2, mask, error, message):
    with pytest.raises(error, match=message):
        qwen2(tokens(1, SEQ), attention_mask=mask)


def test_a_mask_function_with_gaps(qwen2):
    embeddings = torch.empty(1, SEQ, 0, device=DEVICE)
    with pytest.raises(ValueError, match="must be consecutive"):
        masking_utils.create_causal_mask(
            qwen2.config, embeddings, None, None, and_mask_function=lambda b, h, q, k: k % 2 == 0
        )


@pytest.mark.parametrize("mask", [PREFIX_LM, CAUSAL.triu(-3)], ids=["two_way", "window"])
def test_a_mask_that_a_linear_layer_cannot_follow(mask):
    with pytest.raises(ValueError, match="in linear-attention layers"):
        variant(language_model("qwen3_5"), "fa_core")(tokens(1, SEQ), attention_mask=mask)


def test_generating_after_right_padding(qwen2, monkeypatch):
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")  # or a GPU would assert
    with pytest.raises(ValueError, match="Pad on the left"):
        mask = padding_mask([4, 2], "right")
        qwen2.generate(tokens(2, 4), attention_mask=mask, max_new_tokens=2)


@pytest.mark.parametrize("of_keys", [(4, 8), (4, 4, 4)])
def test_other_boundaries_for_the_keys(qwen2, monkeypatch, of_keys):
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    with pytest.raises(ValueError, match="cu_seq_lens_k to equal cu_seq_lens_q"):
        qwen2(tokens(1, SEQ), cu_seq_lens_q=boundaries([6, 6]), cu_seq_lens_k=boundaries(of_keys))


def test_dropout_is_refused_in_training_only(qwen2):
    model = variant(language_model("qwen2", attention_dropout=0.1), "fa_core")
    assert torch.equal(model(tokens(1, SEQ)).logits, qwen2(tokens(1, SEQ)).logits)
    with pytest.raises(NotImplementedError, match=r"no attention dropout.* 0\.1"):
        model.train()(tokens(1, SEQ))


def test_a_position_bias_is_refused():
    config = transformers.T5Config(
        vocab_size=SMALL["vocab_size"], d_model=16, d_ff=16, num_layers=1, num_heads=2
    )
    with pytest.raises(NotImplementedError, match="position_bias"):
        variant(build(transformers.T5EncoderModel, config), "fa_core")(tokens(1, SEQ))
