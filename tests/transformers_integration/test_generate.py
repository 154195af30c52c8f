"""Decoding with each kind of cache."""

import inspect

import pytest
import torch
from transformers import DynamicCache, StaticCache

from .families import FAMILIES, HYBRIDS, WINDOW, language_model
from .harness import check, padding_mask, positions, tokens

pytestmark = pytest.mark.usefixtures("ran_on_the_expected_backend")


def generate(model, input_ids, steps, **options):
    """Each step's logits. The tokens are forced, so that rounding cannot fork two runs."""
    script = tokens(len(input_ids), steps, seed=1).tolist()
    prompt = 1 if model.config.is_encoder_decoder else input_ids.shape[1]
    result = model.generate(
        input_ids=input_ids,
        max_new_tokens=steps,
        prefix_allowed_tokens_fn=lambda row, seen: [script[row][len(seen) - prompt]],
        output_logits=True,
        return_dict_in_generate=True,
        **{"disable_compile": True, **options},
    )
    return {"logits": torch.stack(result.logits).to(model.dtype)}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_left_padded_generation(family, cache, calls):
    # The window fills up while decoding.
    input_ids, mask = tokens(3, WINDOW - 2), padding_mask([WINDOW - 2, 3, 1], "left")
    options = {"attention_mask": mask, "cache_implementation": cache}
    check(language_model(family), lambda model: generate(model, input_ids, 5, **options))
    assert all(call["bias"] is None for call in calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5"])
def test_right_padded_generation(family, cache):
    # The first logits come from a padding token, so its window must reach a real one.
    input_ids, mask = tokens(3, WINDOW - 2), padding_mask([WINDOW - 2, 3, 1], "right")
    options = {"attention_mask": mask, "cache_implementation": cache}
    check(language_model(family), lambda model: generate(model, input_ids, 5, **options))


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5"])
def test_a_second_turn_with_padding_of_its_own(family):
    mask = torch.cat([padding_mask([5, 3], "right"), padding_mask([4, 6], "left")], 1)
    input_ids, position_ids = tokens(2, 11), (mask.cumsum(1) - 1) * mask

    @torch.no_grad()
    def run(model):
        past = model(input_ids[:, :5], mask[:, :5], position_ids[:, :5]).past_key_values
        logits = model(input_ids[:, 5:], mask, position_ids[:, 5:], past).logits
        return {"logits": logits[mask[:, 5:].bool()]}

    check(language_model(family), run)


def new_cache(kind, model):
    if kind == "static":
        return StaticCache(model.config, max_cache_len=40)
    cache = DynamicCache(config=model.config)
    if kind == "recording":
        cache.activate_past_recording()
    return cache


@pytest.mark.parametrize(
    ("family", "cache"),
    [
        *((family, cache) for family in ("gpt_oss", "qwen3_5") for cache in ("dynamic", "static")),
        ("qwen3_next", "recording"),
    ],
)
def test_a_prompt_in_pieces(family, cache):
    pieces = (2, 11, 1, 5, 1)
    input_ids, mask = tokens(2, sum(pieces)), padding_mask([sum(pieces), sum(pieces) - 3], "left")
    position_ids = (mask.cumsum(1) - 1).clamp(min=0)

    @torch.no_grad()
    def run(model):
        past, logits, end = new_cache(cache, model), [], 0
        for length in pieces:
            rows, end = slice(end, end + length), end + length
            logits += [model(input_ids[:, rows], mask[:, :end], position_ids[:, rows], past).logits]
        return {"logits": torch.cat(logits, 1)[mask.bool()]}

    check(language_model(family), run)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5"])
def test_packed_sequences_after_a_cached_prefix(family, cache):
    """The first of them continues the prefix."""
    lengths, prefix = (9, 2, 10), 5
    input_ids, position_ids = tokens(1, sum(lengths)), positions(lengths)

    @torch.no_grad()
    def run(model):
        past = new_cache(cache, model)
        parts = [
            model(input_ids[:, rows], position_ids=position_ids[:, rows], past_key_values=past)
            for rows in (slice(prefix), slice(prefix, None))
        ]
        return {"logits": torch.cat([part.logits for part in parts], 1)}

    @torch.no_grad()
    def alone(model):
        return {"logits": torch.cat([model(x).logits for x in input_ids.split(lengths, 1)], 1)}

    check(language_model(family), run, alone)


def test_decoding_with_gradients_enabled():
    input_ids = tokens(2, 7)

    def run(model):
        with torch.no_grad():
            past = model(input_ids[:, :6]).past_key_values
        embeddings = model.get_input_embeddings()(input_ids[:, 6:]).detach().requires_grad_()
        logits = model(inputs_embeds=embeddings, past_key_values=past).logits
        return {"logits": logits, "gradient": torch.autograd.grad(logits.sum(), embeddings)[0]}

    def at_once(model):
        embeddings = model.get_input_embeddings()(input_ids).detach().requires_grad_()
        logits = model(inputs_embeds=embeddings, use_cache=False).logits[:, 6:]
        gradient = torch.autograd.grad(logits.sum(), embeddings)[0]
        return {"logits": logits, "gradient": gradient[:, 6:]}

    check(language_model("qwen3_5"), run, at_once)


@pytest.mark.both_ends
@pytest.mark.parametrize("family", HYBRIDS)
def test_the_cache_holds_what_stock_leaves_in_it(family):
    @torch.no_grad()
    def run(model):
        past = model(tokens(2, 6)).past_key_values
        model(tokens(2, 1), past_key_values=past)
        layer = past.layers[0]
        held = {"conv": layer.conv_states[0], "state": layer.recurrent_states[0].float()}
        counts = {name: x.double() for name, x in vars(layer).items() if torch.is_tensor(x)}
        return {**held, **counts}

    check(language_model(family), run)


@pytest.mark.both_ends
@pytest.mark.parametrize("dropped", [1, 3])
def test_a_recording_cache_is_rolled_back_as_in_stock(dropped):
    """As assisted generation does. Later releases keep a state for each token that may go."""

    @torch.no_grad()
    def run(model):
        past = model(tokens(2, 6)).past_key_values
        keeps_states = inspect.signature(past.layers[0].activate_past_recording).parameters
        past.activate_past_recording(**({"recurrent_states_to_keep": 3} if keeps_states else {}))
        draft = model(tokens(2, 4, seed=1), past_key_values=past).logits
        past.crop(-dropped)
        return {"draft": draft, "logits": model(tokens(2, 2), past_key_values=past).logits}

    check(language_model("qwen3_5"), run)
