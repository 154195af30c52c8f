"""DeepSeek-V3.2 and GLM-5, whose indexer chooses each query's keys."""

import functools

import pytest
import torch
import transformers

from fa_core.integrations.transformers import attention

from .families import SMALL, build
from .harness import (
    DEVICE,
    DTYPE,
    boundaries,
    check,
    one_by_one,
    padding_mask,
    positions,
    sequence_numbers,
    tokens,
    with_gradients,
)
from .test_compile import BACKEND
from .test_gaps import gapped, train
from .test_generate import generate

pytestmark = pytest.mark.both_ends
on_the_backend = pytest.mark.usefixtures("ran_on_the_expected_backend")

TOP_K = 4
# With few heads many of the indexer's scores are 0, and ties would be broken by position.
INDEXER = {"index_topk": TOP_K, "index_n_heads": 32, "index_head_dim": 64}
LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 16, "q_lora_rank": 16}
# Only the first layer chooses, so that the rounding of attention cannot change a choice.
CONFIGS = {
    "deepseek_v32": (transformers.DeepseekV32Config, {"num_hidden_layers": 1}),
    "glm_moe_dsa": (transformers.GlmMoeDsaConfig, {"indexer_types": ["full", "shared"]}),
}
families = pytest.mark.parametrize("family", CONFIGS)


@functools.cache
def model_of(family):
    kind, options = CONFIGS[family]
    config = kind(**{**SMALL, **INDEXER, **LATENT, **options})
    return build(transformers.AutoModelForCausalLM.from_config, config)


@on_the_backend
@families
def test_training_with_padding(family, calls):
    mask = torch.cat([gapped(15), padding_mask([15, 6], "left"), padding_mask([15, 9], "right")])
    check(model_of(family), lambda model: train(model, mask))
    for call in calls:
        assert "key_indices" not in call
        assert call["bias"].dtype == torch.bool and call["bias"].sum(-1).max() == TOP_K
        lo, hi = call["key_range"].unbind(-1)
        assert (hi <= torch.arange(1, 16, device=DEVICE)).all() and (lo[3, 9:] >= 9).all()


@on_the_backend
@families
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(family, cache):
    mask = torch.cat([padding_mask([7, 2], "left"), gapped(7)[1:], torch.ones_like(gapped(7, 1))])
    mask[3, 1] = 0  # its positions, 0 0 1 2, would be a packing if that token were real
    options = {"attention_mask": mask, "cache_implementation": cache}
    check(model_of(family), lambda model: generate(model, tokens(4, 7), 3, **options))


@on_the_backend
@families
@pytest.mark.parametrize("mark", ["position_ids", "seq_idx", "cu_seq_lens_q"])
def test_each_packed_sequence_chooses_among_its_own_keys(family, mark):
    lengths, input_ids = (9, 7, 1, 8, 7), tokens(2, 16)
    marks = {
        "position_ids": positions(lengths).view(2, 16),
        "seq_idx": sequence_numbers(lengths).view(2, 16),
        "cu_seq_lens_q": boundaries(lengths),
    }

    def run(model):
        model.train().gradient_checkpointing_enable()
        return with_gradients(model, model(input_ids, **{mark: marks[mark]}).logits)

    check(model_of(family), run, one_by_one(input_ids, lengths))


@on_the_backend
@torch.no_grad()
def test_a_packing_after_a_padded_cache():
    input_ids, mask = tokens(1, 20), padding_mask([20, 17], "left")[1:]

    def together(model):
        past = model(input_ids[:, :8], mask[:, :8], positions([8]) - 3).past_key_values
        places = positions([11, 6])[:, 5:]
        return {"logits": model(input_ids[:, 8:], mask, places, past).logits}

    def alone(model):
        first, second = (model(x).logits for x in input_ids[:, 3:].split([11, 6], 1))
        return {"logits": torch.cat([first[:, 5:], second], 1)}

    check(model_of("glm_moe_dsa"), together, alone)


@on_the_backend
@pytest.mark.slow
def test_a_new_packing_reuses_the_graph():
    lengths, input_ids = (2, 1, 10, 7), tokens(1, 20)

    def run(model):
        torch.compiler.reset()
        compiled = torch.compile(model, fullgraph=True, backend=BACKEND)
        compiled(input_ids, position_ids=positions([11, 9]), use_cache=False)
        with torch.compiler.set_stance("fail_on_recompile"):
            logits = compiled(input_ids, position_ids=positions(lengths), use_cache=False).logits
        return with_gradients(model, logits)

    check(model_of("deepseek_v32"), run, one_by_one(input_ids, lengths))


@on_the_backend
@pytest.mark.parametrize("kind", ["none", "boolean", "additive"])
def test_indices_beside_a_mask_of_each_head(kind):
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(3, 1, 2, 9, 64, generator=generator).to(DEVICE, DTYPE)
    scores = torch.randn(1, 2, 9, 9, generator=generator).to(DEVICE, DTYPE)
    indices = torch.randint(-2, 12, (1, 9, 6), generator=generator).to(DEVICE)
    chosen = (indices[..., None] == torch.arange(9, device=DEVICE)).any(-2)[:, None]
    mask, joined = {
        "none": (None, chosen),
        "boolean": (scores > -0.5, chosen & (scores > -0.5)),
        "additive": (scores, scores.masked_fill(~chosen, -torch.inf)),
    }[kind]
    layer = torch.nn.Module()
    out, _ = attention.forward(layer, *qkv, mask, indices=indices)
    torch.testing.assert_close(out, attention.forward(layer, *qkv, joined)[0])


def test_other_indices_are_refused():
    layer, qkv = torch.nn.Module(), torch.zeros(3, 1, 2, 9, 64)
    for wrong in (torch.zeros(1, 9, 4), torch.zeros(1, 2, 9, 4).long(), [1]):
        with pytest.raises(ValueError, match="needs the indices of Module as integers"):
            attention.forward(layer, *qkv, indices=wrong)
    with pytest.raises(NotImplementedError, match="block_indices"):
        attention.forward(layer, *qkv, block_indices=torch.zeros(1, 2, 9, 4).long())
