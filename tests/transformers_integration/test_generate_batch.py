"""Continuous batching, against stock eager on each request alone."""

from types import SimpleNamespace

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import fa_core
from fa_core.integrations.transformers import paged

from .families import language_model
from .harness import DTYPE, check, tokens, variant

pytestmark = pytest.mark.both_ends

PROMPTS = [tokens(length, seed=length).tolist() for length in (3, 21, 12)]
NEW = 4


def generate_batch(model):
    # So few tokens a step that prefills are cut into chunks, and share steps with decodes.
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16, return_logprobs=True)
    generation = GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(
        PROMPTS, generation, continuous_batching_config=batching, progress_bar=False
    )
    by_prompt = {tuple(x.prompt_ids): x for x in results.values()}
    return [by_prompt[tuple(prompt)] for prompt in PROMPTS]


@pytest.mark.usefixtures("ran_on_the_expected_backend")
@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gpt_oss"])
def test_each_request_gets_its_own_log_probabilities(family, monkeypatch):
    requests, batches, attention_varlen = [], [], fa_core.attention_varlen

    def recording(q, k, v, cu_seqlens_q, *rest, **options):
        batches.append(len(cu_seqlens_q) - 1)
        return attention_varlen(q, k, v, cu_seqlens_q, *rest, **options)

    def batched(model):
        requests.extend(generate_batch(model))
        assert model.config._attn_implementation == "fa_core"
        return {"logprobs": torch.tensor([x.logprobs for x in requests], device=model.device)}

    @torch.no_grad()
    def alone(model):
        rows = []
        for request in requests:
            ids = torch.tensor(request.prompt_ids + request.generated_tokens, device=model.device)
            logits = model(ids[None, :-1]).logits[0, -NEW:].float()
            rows.append(logits.log_softmax(-1).gather(1, ids[-NEW:, None])[:, 0])
        return {"logprobs": torch.stack(rows)}

    monkeypatch.setattr(fa_core, "attention_varlen", recording)
    check(language_model(family), batched, alone)
    assert max(batches) > 1


def test_a_kind_of_layer_that_needs_its_mask_is_refused():
    layer = SimpleNamespace(config=SimpleNamespace(layer_types=["chunked_attention"]), layer_idx=0)
    lengths = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 4]))
    with pytest.raises(NotImplementedError, match="chunked_attention layers"):
        paged.forward(layer, *torch.zeros(3, 1, 2, 4, 8), **lengths)


def test_an_ordinary_call_of_a_batched_model_is_refused():
    with pytest.raises(ValueError, match="set up for continuous batching"):
        variant(language_model("qwen2"), paged.NAME)(tokens(1, 5))


def test_other_implementations_are_left_alone(monkeypatch):
    monkeypatch.delattr(fa_core, "attention_varlen")
    requests = generate_batch(variant(language_model("qwen2"), "paged|eager", DTYPE))
    assert [len(x.generated_tokens) for x in requests] == [NEW] * len(PROMPTS)
