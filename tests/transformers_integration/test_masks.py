"""A user's own masks, and what is refused."""

import pytest
import torch
import transformers
from transformers import masking_utils

from fa_core.integrations.transformers import checks, encoding, patterns

from .families import SMALL, build, config_of, language_model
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
def test_a_dense_mask_overrides_causality_and_positions(form, calls):
    inputs = {"position_ids": positions([7, 5])}
    stock = with_mask(lambda dtype: additive(PREFIX_LM, dtype), **inputs)
    check(language_model("qwen2"), with_mask(form, **inputs), stock)
    assert all(call["bias"] is None and not call["causal"] for call in calls)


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
    monkeypatch.setattr(patterns, "_ELEMENTS_AT_ONCE", 5 * 2 * SEQ)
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
        (CAUSAL.long(), TypeError, "boolean or additive"),
        (CAUSAL[..., 1:], ValueError, r"\(1, 28, 12, 12\).* got \(1, 1, 12, 11\)"),
    ],
)
def test_a_dense_mask_that_cannot_be_honoured(qwen2, mask, error, message):
    with pytest.raises(error, match=message):
        qwen2(tokens(1, SEQ), attention_mask=mask)


@pytest.mark.parametrize(
    "mask",
    [
        pytest.param(PREFIX_LM, id="two_way"),
        pytest.param(CAUSAL.triu(-3), id="window"),
        pytest.param(with_a_gap(), id="gap"),
        pytest.param(additive(CAUSAL) - 2 * torch.eye(SEQ, device=DEVICE), id="bias"),
        pytest.param(additive(CAUSAL).requires_grad_(), id="gradient"),
        pytest.param(torch.cat([CAUSAL, PREFIX_LM] * 8, 1), id="heads"),
    ],
)
def test_a_mask_that_a_linear_layer_cannot_follow(mask):
    with pytest.raises(ValueError, match="in linear-attention layers"):
        variant(language_model("qwen3_5"), "fa_core")(tokens(1, SEQ), attention_mask=mask)


@pytest.mark.parametrize("of_keys", [(4, 8), (4, 4, 4)])
def test_other_boundaries_for_the_keys(qwen2, monkeypatch, of_keys):
    monkeypatch.setenv("FA_CHECK_INPUTS", "1")
    with pytest.raises(ValueError, match="cu_seq_lens_k to equal cu_seq_lens_q"):
        qwen2(tokens(1, SEQ), cu_seq_lens_q=boundaries([6, 6]), cu_seq_lens_k=boundaries(of_keys))


@pytest.mark.parametrize(
    ("family", "inputs", "causal"),
    [
        ("qwen2", {}, True),
        ("qwen2", {"attention_mask": padding_mask([SEQ, 7], "left")}, True),
        ("gemma2", {"position_ids": positions([7, 5]), "use_cache": False}, True),
        ("qwen2", {"static": True}, False),
    ],
)
@torch.no_grad()
def test_causal_masks_say_so(family, inputs, causal, calls):
    model, inputs = variant(language_model(family), "fa_core"), dict(inputs)
    if inputs.pop("static", False):
        inputs["past_key_values"] = transformers.StaticCache(model.config, 2 * SEQ)
    model(tokens(2, SEQ), **inputs)
    assert [call["causal"] for call in calls] == [causal, causal]
    assert all(call["bias"] is None for call in calls)


@pytest.mark.both_ends
@pytest.mark.parametrize(
    ("create", "options"),
    [
        (masking_utils.create_bidirectional_mask, {}),
        (masking_utils.create_bidirectional_sliding_window_mask, {}),
        (masking_utils.create_causal_mask, {"block_sequence_ids": sequence_numbers([7, 5])}),
        (
            masking_utils.create_causal_mask,
            {"block_sequence_ids": sequence_numbers([7, 5]), "position_ids": positions([7, 5])},
        ),
        (
            masking_utils.create_causal_mask,
            {"or_mask_function": lambda b, h, q, k: k < 5, "position_ids": positions([7, 5])},
        ),
    ],
)
def test_masks_that_look_ahead_are_not_causal(create, options):
    config = config_of("gemma2", attn_implementation="fa_core")
    embeddings = torch.empty(1, SEQ, 0, device=DEVICE)
    mask = encoding.decode(create(config, embeddings, None, None, **options), SEQ, SEQ)
    assert mask.keys.hi[0, 0] > 1
    assert not mask.causal


@pytest.mark.parametrize(
    "compute",
    [
        pytest.param(lambda mask: torch.zeros(1, device=DEVICE) + mask, id="add"),
        pytest.param(lambda mask: mask[..., :4], id="slice"),
        pytest.param(lambda mask: mask.to(torch.bool), id="cast"),
        pytest.param(lambda mask: torch.cat([mask, mask], -1), id="join"),
        pytest.param(lambda mask: mask.clone().to(DEVICE).detach() == 0, id="copy"),
    ],
)
def test_an_unknown_model_that_computes_with_the_mask_is_refused(qwen2, compute):
    def hook(layer, args, kwargs):
        compute(kwargs["attention_mask"])

    qwen2.model.layers[0].register_forward_pre_hook(hook, with_kwargs=True)
    with pytest.raises(NotImplementedError, match="computes with its attention mask"):
        qwen2(tokens(1, 4))


def test_a_graph_gives_nan_for_a_mask_that_a_linear_layer_cannot_follow(monkeypatch):
    model = variant(language_model("qwen3_5"), "fa_core")
    monkeypatch.setattr(checks, "is_capturing", lambda tensor: True)
    assert model(tokens(1, SEQ), CAUSAL).logits.isfinite().all()
    assert model(tokens(1, SEQ), CAUSAL.triu(-3)).logits[:, -1].isnan().all()
