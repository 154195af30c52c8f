"""Masks that come from images."""

import pytest
import torch
import transformers

from .families import WINDOW, build, config_of
from .harness import DEVICE, boundaries, check, padding_mask, tokens, with_gradients
from .test_generate import generate

pytestmark = pytest.mark.usefixtures("ran_on_the_expected_backend")

IMAGE = 5
TOWER = {"intermediate_size": 16, "initializer_range": 0.05}


def pixels(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2)).to(DEVICE)


def test_pixtral_keeps_images_apart():
    config = transformers.PixtralVisionConfig(
        hidden_size=2 * 104,
        num_attention_heads=2,
        num_hidden_layers=2,
        image_size=24,
        patch_size=4,
        **TOWER,
    )
    images, sizes = pixels(3, 3, 24, 24), [(24, 24), (4, 8), (16, 20)]

    def run(model):
        return with_gradients(model, model(images, sizes).last_hidden_state)

    check(build(transformers.PixtralVisionModel, config), run)


@pytest.fixture(scope="module")
def gemma3():
    tower = transformers.SiglipVisionConfig(
        hidden_size=2 * 72,
        num_attention_heads=2,
        num_hidden_layers=1,
        image_size=16,
        patch_size=4,
        vision_use_head=False,
        **TOWER,
    )
    config = transformers.Gemma3Config(
        text_config=config_of("gemma3"),
        vision_config=tower,
        mm_tokens_per_image=16,
        image_token_index=IMAGE,
    )
    assert config.mm_tokens_per_image > WINDOW
    model = build(transformers.Gemma3ForConditionalGeneration, config)
    for name, parameter in model.named_parameters():
        # The softmax cancels a bias on the keys, whose gradient is therefore only noise.
        parameter.requires_grad_(not name.endswith("k_proj.bias"))
    return model


def gemma3_prompts():
    input_ids = tokens(2, 40)
    input_ids[0, 2:18] = input_ids[0, 20:36] = input_ids[1, 12:28] = IMAGE
    return input_ids, {
        "attention_mask": padding_mask([40, 31], "left"),
        "token_type_ids": (input_ids == IMAGE).long(),
        "pixel_values": pixels(3, 3, 16, 16),
    }


def test_gemma3_images_see_both_ways(gemma3):
    input_ids, inputs = gemma3_prompts()
    real = inputs["attention_mask"].bool()
    check(gemma3, lambda model: with_gradients(model, model(input_ids, **inputs).logits[real]))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gemma3_generates_after_images(gemma3, cache):
    input_ids, inputs = gemma3_prompts()
    check(gemma3, lambda model: generate(model, input_ids, 3, cache_implementation=cache, **inputs))


def test_the_packing_of_the_text_does_not_cut_an_image():
    tower = transformers.Qwen3_5VisionConfig(
        depth=1, hidden_size=2 * 72, num_heads=2, out_hidden_size=32, patch_size=2, **TOWER
    )
    config = transformers.Qwen3_5Config(
        text_config=config_of("qwen3_5"), vision_config=tower, image_token_id=IMAGE
    )
    lengths, input_ids = (9, 7), tokens(1, 16)
    input_ids[0, 2:6] = IMAGE
    image = {
        "pixel_values": pixels(16, 3 * 2 * 2 * 2),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=DEVICE),
    }

    def logits(model, input_ids, **inputs):
        return model(input_ids, mm_token_type_ids=(input_ids == IMAGE).int(), **inputs).logits

    def run(model):
        return {"logits": logits(model, input_ids, cu_seq_lens_q=boundaries(lengths), **image)}

    def alone(model):
        first, second = input_ids.split(lengths, 1)
        return {"logits": torch.cat([logits(model, first, **image), logits(model, second)], 1)}

    check(build(transformers.Qwen3_5ForConditionalGeneration, config), run, alone)
