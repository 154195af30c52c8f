"""A real model's text. Deselect it on a host without a network: `-m "not pretrained"`."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from .harness import DEVICE, DTYPE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Continuations that leave no close choice for rounding to tip.
PROMPTS = {
    "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11,": "12, 13",
    "Monday, Tuesday, Wednesday,": "Thursday, Friday",
}


@pytest.mark.pretrained
@pytest.mark.usefixtures("ran_on_the_expected_backend")
def test_the_same_text_as_eager():
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    inputs = tokenizer(list(PROMPTS), padding=True, return_tensors="pt").to(DEVICE)
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="fa_core", dtype=DTYPE)
    model.to(DEVICE)

    def texts():
        return tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=7, do_sample=False))

    ours = texts()
    model.set_attn_implementation("eager")
    assert ours == texts()
    for text, continuation in zip(ours, PROMPTS.values(), strict=True):
        assert continuation in text
