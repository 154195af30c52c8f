"""Attention dropout, against eager attention that is made to drop the same weights."""

import pytest
import torch
from torch._dynamo import config as dynamo_config
from torch._inductor import config as inductor_config

from fa_core.backend import dropout
from fa_core.ops.attention import draw_seed

from .families import language_model
from .harness import DEVICE, check, tokens, variant, with_gradients
from .test_compile import BACKEND

pytestmark = pytest.mark.usefixtures("ran_on_the_expected_backend")

PROBABILITY = 0.3


def drop_as_ours(weights, p, training):
    assert training
    assert p == PROBABILITY
    batch, heads, seq_q, seq_k = weights.shape
    token = torch.arange(batch * seq_q, device=DEVICE).view(batch, 1, seq_q, 1)
    head = torch.arange(heads, device=DEVICE).view(heads, 1, 1)

    def wrap(x):
        return x & 0xFFFFFFFF

    row = dropout.row_bits(draw_seed(weights.device).long(), token, head, wrap)
    bits = dropout.weight_bits(row, torch.arange(seq_k, device=DEVICE), wrap)
    return weights * (bits >= dropout.threshold(p)) / (1 - p)


def step(model, forward):
    torch.manual_seed(4)
    return with_gradients(model, forward(tokens(2, 12), use_cache=False).logits)


@pytest.mark.parametrize("mode", ["plain", "checkpointed", "reentrant", "compiled"])
def test_dropout_in_training(mode, monkeypatch):
    def run(model):
        model.train()
        if mode != "plain":
            model.gradient_checkpointing_enable({"use_reentrant": mode == "reentrant"})
        if mode != "compiled":
            return step(model, model)
        torch.compiler.reset()
        # Later releases set a variable in each attention layer, whatever its implementation.
        side_effects = dynamo_config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
        with side_effects, inductor_config.patch(fallback_random=True):  # the seeds of eager mode
            return step(model, torch.compile(model, fullgraph=True, backend=BACKEND))

    def stock_run(model):
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.functional, "dropout", drop_as_ours)
            return step(model.train(), model)

    layers = {"num_hidden_layers": 1} if mode == "compiled" else {}
    check(language_model("qwen2", attention_dropout=PROBABILITY, **layers), run, stock_run)


def test_no_dropout_in_evaluation():
    plain = variant(language_model("qwen2"), "fa_core")
    model = variant(language_model("qwen2", attention_dropout=PROBABILITY), "fa_core")
    assert torch.equal(model(tokens(1, 12)).logits, plain(tokens(1, 12)).logits)
