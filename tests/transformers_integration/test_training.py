"""Logits and gradients of padded and packed batches."""

import pytest
import torch
from transformers import DataCollatorWithFlattening

from .families import FAMILIES, HYBRIDS, language_model
from .harness import (
    DEVICE,
    assert_as_close_as_eager,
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

pytestmark = pytest.mark.usefixtures("ran_on_the_expected_backend")

# Longer than a window and a chunk of the delta rule, and shorter than the convolution.
LENGTHS = (13, 1, 2, 70)


def packed(input_ids, **marks):
    return lambda model: with_gradients(model, model(input_ids, **marks).logits)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_padding(family, side):
    input_ids, mask = tokens(3, 21), padding_mask([21, 12, 1], side)

    def run(model):
        return with_gradients(model, model(input_ids, attention_mask=mask).logits[mask.bool()])

    check(language_model(family), run)


@pytest.mark.parametrize("family", FAMILIES)
def test_packing_by_positions(family):
    input_ids = tokens(1, sum(LENGTHS))
    run = packed(input_ids, position_ids=positions(LENGTHS), use_cache=False)
    check(language_model(family), run, one_by_one(input_ids, LENGTHS))


@pytest.mark.parametrize("family", FAMILIES)
def test_packing_by_the_flattening_collator(family):
    input_ids = tokens(1, sum(LENGTHS))
    features = [{"input_ids": part.tolist()} for part in input_ids[0].split(LENGTHS)]
    batch = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(features)
    batch = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}
    run = packed(batch.pop("input_ids"), **batch, use_cache=False)
    check(language_model(family), run, one_by_one(input_ids, LENGTHS))


# Rotary embeddings are relative, so positions that run on give the same as those that restart.
@pytest.mark.parametrize("marks", ["cu_seq_lens", "seq_idx", "cache", "mask_of_ones"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_packing_that_stock_transformers_overlooks(family, marks):
    input_ids, cu_seqlens = tokens(1, sum(LENGTHS)), boundaries(LENGTHS)
    arguments = {
        "cu_seq_lens": {"cu_seq_lens_q": cu_seqlens, "cu_seq_lens_k": cu_seqlens},
        "seq_idx": {"seq_idx": sequence_numbers(LENGTHS)},
        "cache": {"position_ids": positions(LENGTHS), "use_cache": True},
        "mask_of_ones": {"position_ids": positions(LENGTHS), "attention_mask": input_ids >= 0},
    }[marks]
    check(language_model(family), packed(input_ids, **arguments), one_by_one(input_ids, LENGTHS))


@pytest.mark.parametrize("by", ["position_ids", "cu_seq_lens_q"])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5"])
def test_rows_that_are_packed_differently(family, by):
    lengths = (5, 15, 1, 1, 11, 7)
    marks = positions(lengths).view(2, 20) if by == "position_ids" else boundaries(lengths)
    run = packed(tokens(2, 20), **{by: marks}, use_cache=False)
    check(language_model(family), run, one_by_one(tokens(2, 20), lengths))


@pytest.mark.parametrize("family", ["gpt_oss", *HYBRIDS])
def test_positions_that_skip_ahead_are_one_sequence(family):
    position_ids = torch.tensor([[0, 1, 2, 50, 51, 51, 52, 90]], device=DEVICE)
    check(language_model(family), packed(tokens(1, 8), position_ids=position_ids))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5"])
def test_gradient_checkpointing(family, reentrant):
    lengths = (9, 2, 12)
    input_ids = tokens(1, sum(lengths))

    def run(model):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        return packed(input_ids, position_ids=positions(lengths))(model)

    check(language_model(family), run, one_by_one(input_ids, lengths))


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_fp32_parameters_under_autocast(family):
    def run(implementation, enabled):
        model = variant(language_model(family), implementation, torch.float32)
        with torch.autocast(DEVICE, torch.bfloat16, enabled):
            logits = model(tokens(2, 21)).logits
        return with_gradients(model, logits)

    assert_as_close_as_eager(run("fa_core", True), run("eager", False), run("eager", True))
