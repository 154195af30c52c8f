"""Gemma 4, whose global layers have head dim 512 and whose last layers share earlier keys."""

import functools

import pytest
import torch
import transformers
from transformers import masking_utils
from transformers.models.gemma4 import modeling_gemma4

from fa_core import dispatch
from fa_core.integrations.transformers import attention, checks, wide_heads

from .families import SMALL, WINDOW, build, heads
from .harness import (
    DEVICE,
    DTYPE,
    VOCABULARY,
    check,
    one_by_one,
    padding_mask,
    positions,
    tokens,
    with_gradients,
)
from .test_compile import BACKEND
from .test_gaps import first_keys_and_window, gapped, train
from .test_generate import generate
from .test_vision import IMAGE, TOWER, pixels

pytestmark = [
    pytest.mark.both_ends,
    pytest.mark.usefixtures("ran_on_the_expected_backend", "wide_problems"),
]

NOT_ABOVE_256 = {"block_mask", "bias_grad", "alibi", "dropout", "fp8_q", "fp8_kv", "key_indices"}


def text_config(layers):
    """Two layers with keys of their own, and any others with theirs."""
    return transformers.Gemma4TextConfig(
        **{**SMALL, "num_hidden_layers": layers},
        **heads(2, 1, 256),
        layer_types=["sliding_attention", "full_attention"] * (layers // 2),
        num_kv_shared_layers=layers - 2,
        sliding_window=WINDOW,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=8,
        use_bidirectional_attention="vision",
    )


def mild(model):
    """Its scale is 1, and with the norms' initial weights every softmax would have one key."""
    for name, parameter in model.named_parameters():
        if name.endswith("q_norm.weight"):
            parameter.data.fill_(0.08)
    return model


@functools.cache
def gemma4(layers=4):
    return mild(build(transformers.AutoModelForCausalLM.from_config, text_config(layers)))


@pytest.fixture
def wide_problems(monkeypatch, ran_on_the_expected_backend):
    """Fail unless head dim 512 was reached, and only with what the kernels take there."""
    problems, cached_plan = set(), dispatch.cached_plan

    def recording(problem, *rest):
        if problem.head_dim == 512:
            problems.add(problem)
        return cached_plan(problem, *rest)

    torch.compiler.reset()
    monkeypatch.setattr(dispatch, "cached_plan", recording)
    monkeypatch.setattr(wide_heads, "runs_on_kernels", lambda mask: True)
    yield problems
    assert problems
    for problem in problems:
        assert not problem.features & NOT_ABOVE_256 and problem.bias_dtype in (None, torch.bool)


def has_bias(problems):
    return any("bias" in problem.features for problem in problems)


@pytest.mark.parametrize("padding", ["left", "right", "gaps"])
def test_training(padding, wide_problems):
    mask = gapped(13) if padding == "gaps" else padding_mask([13, 6], padding)
    # In bf16 its gradients are off by 6%, and stock SDPA misses eager's yardstick as often as fa.
    check(gemma4(), lambda model: train(model, mask), yardsticks=("eager", "sdpa"))
    assert has_bias(wide_problems) == (padding == "gaps")


def test_packing(wide_problems):
    lengths, input_ids = (2, 11, 5), tokens(1, 18)

    def run(model):
        return with_gradients(model, model(input_ids, position_ids=positions(lengths)).logits)

    check(gemma4(), run, one_by_one(input_ids, lengths))
    assert not has_bias(wide_problems)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["left", "gaps"])
def test_generation(padding, cache):
    mask = gapped(WINDOW + 2) if padding == "gaps" else padding_mask([WINDOW + 2, 3], "left")
    options = {"attention_mask": mask, "cache_implementation": cache}
    check(gemma4(), lambda model: generate(model, tokens(*mask.shape), 3, **options))


@pytest.mark.parametrize("made_ahead", [False, True])
@torch.no_grad()
def test_the_last_logits_of_a_packing(made_ahead, calls):
    lengths, input_ids, kept = (9, 3), tokens(1, 12), 5

    def run(model):
        embeddings = torch.empty(1, 12, 0, dtype=DTYPE, device=DEVICE)
        masks = masking_utils.create_masks_for_generate(model.config, embeddings, None, None)
        given = (masks if made_ahead else None, positions(lengths))
        return {"logits": model(input_ids, *given, logits_to_keep=kept).logits}

    def alone(model):
        logits = torch.cat([model(x).logits for x in input_ids.split(lengths, 1)], 1)
        return {"logits": logits[:, -kept:]}

    check(gemma4(), run, alone)
    slices = hasattr(modeling_gemma4.Gemma4TextModel, "_maybe_slice_kv_shared_inputs")
    assert calls[-1]["key_range"].shape[1] == (kept if slices else 12)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_mask_function_with_gaps(compiled, wide_problems, monkeypatch):
    create = functools.partial(
        masking_utils.create_causal_mask, and_mask_function=first_keys_and_window
    )
    monkeypatch.setattr(modeling_gemma4, "create_causal_mask", create)
    mask = gapped(66)  # enough queries for a block mask

    def run(model):
        whole = torch.compile(model, fullgraph=True, backend=BACKEND) if compiled else None
        return train(model, mask, whole)

    check(gemma4(2), run, lambda model: train(model, mask))
    assert has_bias(wide_problems)


def test_two_way_image_blocks():
    tower = transformers.Gemma4VisionConfig(
        hidden_size=16,
        **heads(1, 1, 64),
        num_hidden_layers=1,
        patch_size=2,
        pooling_kernel_size=2,
        position_embedding_size=8,
        **TOWER,
    )
    config = transformers.Gemma4Config(
        text_config=text_config(2), vision_config=tower, image_token_id=IMAGE
    )
    input_ids, mask = tokens(2, 20), padding_mask([20, 18], "left")
    input_ids[:, 4:16] = IMAGE
    places = torch.cartesian_prod(torch.arange(6), torch.arange(8)).to(DEVICE).expand(2, -1, -1)
    images = {"pixel_values": pixels(2, 48, 12), "image_position_ids": places}

    @torch.no_grad()
    def run(model):
        kinds = (input_ids == IMAGE).long()
        logits = model(input_ids, attention_mask=mask, mm_token_type_ids=kinds, **images).logits
        return {"logits": logits[mask.bool()]}

    check(mild(build(transformers.Gemma4ForConditionalGeneration, config)), run)


@pytest.mark.parametrize("in_a_graph", [False, True])
def test_an_additive_mask_that_only_hides_keys(in_a_graph, wide_problems, monkeypatch):
    qkv = torch.randn(3, 1, 2, 9, 512, generator=torch.Generator().manual_seed(0))
    qkv, visible = qkv.to(DEVICE, DTYPE), gapped(9, 1).bool()[None, None]
    mask = torch.where(visible, 0, torch.finfo(DTYPE).min).to(DTYPE)
    layer = torch.nn.Module()
    expected, _ = attention.forward(layer, *qkv, visible)
    monkeypatch.setattr(checks, "is_capturing", lambda tensor: in_a_graph)
    torch.testing.assert_close(attention.forward(layer, *qkv, mask)[0], expected)
    if in_a_graph:  # which cannot refuse other values
        assert attention.forward(layer, *qkv, mask + 1)[0].isnan().all()
    else:  # they reach the backends, to be honoured or refused
        assert torch.equal(wide_heads.as_boolean(mask + 1)[0], mask + 1)
