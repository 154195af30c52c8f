"""PEFT's adapters, and whatever else attaches to a submodule of a linear-attention layer."""

import copy

import peft
import pytest
import torch

from .families import HYBRIDS, language_model
from .harness import check, one_by_one, padding_mask, positions, tokens, variant, with_gradients
from .test_generate import generate

on_the_backend = pytest.mark.usefixtures("ran_on_the_expected_backend")

TASK = {"task_type": "CAUSAL_LM"}
LORA = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **TASK)
PREFIX = peft.PrefixTuningConfig(num_virtual_tokens=3, **TASK)
PROMPT = peft.PromptTuningConfig(num_virtual_tokens=3, **TASK)


def adapted(family, config):
    torch.manual_seed(0)
    return peft.get_peft_model(copy.deepcopy(language_model(family)), copy.deepcopy(config)).eval()


def padded(side, with_positions=False):
    mask = padding_mask([9, 4], side)
    given = {"position_ids": (mask.cumsum(1) - 1) * mask} if with_positions else {}

    def run(model):
        logits = model(input_ids=tokens(2, 9), attention_mask=mask, **copy.deepcopy(given)).logits
        results = with_gradients(model, logits[:, -9:][mask.bool()])
        assert len(results) > 1
        return results

    return run


def generating(side):
    mask = padding_mask([6, 3], side)
    return lambda model: generate(model, tokens(2, 6), 3, attention_mask=mask)


@on_the_backend
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_lora(family):
    model = adapted(family, LORA)
    check(model, padded("left"))
    check(model, generating("left"))

    def packed(model):
        return with_gradients(model, model(tokens(1, 12), position_ids=positions([5, 7])).logits)

    check(model, packed, one_by_one(tokens(1, 12), [5, 7]))


@on_the_backend
@pytest.mark.parametrize("side", ["left", "right"])
def test_prefix_tuning(side):
    model = adapted("qwen2", PREFIX)
    check(model, padded(side))
    check(model, padded(side, with_positions=True))
    check(model, generating(side))


@on_the_backend
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_prompt_tuning(family, side):
    """Padding on the left then lies between the prompt and the text."""
    model = adapted(family, PROMPT)
    check(model, padded(side))
    check(model, generating(side))


@pytest.mark.parametrize(
    "config",
    [
        peft.LNTuningConfig(target_modules=["linear_attn.norm"], **TASK),
        peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["linear_attn.norm"], **TASK),
    ],
    ids=["ln_tuning", "modules_to_save"],
)
def test_training_the_gated_norm(config):
    def run(model):
        results = padded("left")(model)
        assert any("linear_attn.norm" in name for name in results)
        return results

    model = adapted("qwen3_5", config)
    check(model, run)
    check(model, generating("left"))


@pytest.mark.parametrize("family", HYBRIDS)
def test_hooks_on_every_submodule_see_and_change_what_they_do_in_stock(family):
    def run(model):
        seen = {}
        for name, module in model.model.layers[0].linear_attn.named_children():

            def hook(module, inputs, output, name=name):
                seen.update({f"{name} input {i}": x.detach() for i, x in enumerate(inputs)})
                return output * 0.5

            module.register_forward_hook(hook)
        results = with_gradients(model, model(tokens(2, 9)).logits)
        assert "norm input 1" in seen
        return {**results, **seen}

    check(language_model(family), run)


@pytest.mark.parametrize("way", ["pre_hook", "backward_hook", "global_hook", "own_forward"])
def test_other_ways_to_reach_the_gated_norm(way, request):
    model = variant(language_model("qwen3_5"), "fa_core")
    norm, reached = model.model.layers[0].linear_attn.norm, []

    def note(module, *tensors):
        reached.append(module)

    if way == "pre_hook":
        norm.register_forward_pre_hook(note)
    elif way == "backward_hook":
        norm.register_full_backward_hook(note)
    elif way == "global_hook":
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(note).remove)
    else:
        norm.forward = lambda x, gate: note(norm) or x * gate
    model(tokens(1, 5)).logits.sum().backward()
    assert reached.count(norm) == 1
