"""Padding and mask functions that leave a query's keys in several pieces."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import CompileConfig, Qwen2ForCausalLM, masking_utils
from transformers.models.qwen2 import modeling_qwen2

import fa_core
from fa_core.integrations.transformers import attention, checks

from .families import config_of, language_model
from .harness import DEVICE, DTYPE, check, padding_mask, positions, tokens, variant, with_gradients
from .test_compile import BACKEND
from .test_generate import generate

on_the_backend = pytest.mark.usefixtures("ran_on_the_expected_backend")

# Few queries get a boolean bias, and many a block mask.
FEW, MANY = 12, 140


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def gapped(seq, batch=2):
    """The last row has padding on the left, in the middle and alone."""
    mask = torch.ones(batch, seq, dtype=torch.long, device=DEVICE)
    mask[-1, 0] = mask[-1, 3 : seq // 2] = mask[-1, -2] = 0
    return mask


def first_keys_and_window(b, h, i, j):
    return (j < 2 + b) | (i - j < 5)


def use_rule(monkeypatch, **functions):
    """Qwen2 then makes its masks with these functions, in its forward and in `generate`."""

    def create(**arguments):
        return masking_utils.create_causal_mask(**arguments, **functions)

    ahead = staticmethod(functools.partial(masking_utils.create_masks_for_generate, **functions))
    monkeypatch.setattr(modeling_qwen2, "create_causal_mask", create)
    monkeypatch.setattr(Qwen2ForCausalLM, "create_masks_for_generate", ahead, raising=False)


@pytest.fixture
def with_a_rule(monkeypatch):
    use_rule(monkeypatch, and_mask_function=first_keys_and_window)


@pytest.fixture
def qwen2():
    return language_model("qwen2", num_hidden_layers=1)


def train(model, mask, forward=None):
    forward = model if forward is None else forward
    logits = forward(tokens(*mask.shape), mask, use_cache=False).logits
    return with_gradients(model, logits[mask.bool()])


@on_the_backend
@pytest.mark.both_ends
@pytest.mark.parametrize("family", ["qwen2", "gpt_oss", "qwen3_5"])
def test_padding(family, calls):
    check(language_model(family), lambda model: train(model, gapped(21)))
    assert all(call["causal"] and call["bias"].shape[:3] == (2, 1, 1) for call in calls)


@on_the_backend
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5"])
def test_generation_from_a_prompt_with_gaps(family, cache):
    options = {"attention_mask": gapped(FEW), "cache_implementation": cache}
    check(language_model(family), lambda model: generate(model, tokens(2, FEW), 3, **options))


@on_the_backend
@pytest.mark.both_ends
@pytest.mark.parametrize("seq", [FEW, MANY])
@pytest.mark.parametrize(
    "functions",
    [
        pytest.param({"and_mask_function": first_keys_and_window}, id="and"),
        pytest.param({"or_mask_function": lambda b, h, i, j: j % 7 == 2}, id="or"),
    ],
)
def test_a_mask_function(qwen2, functions, seq, calls, monkeypatch):
    use_rule(monkeypatch, **functions)
    check(qwen2, lambda model: train(model, gapped(seq)))
    assert (calls[0]["bias"] is None, calls[0]["mask"] is None) == (seq == MANY, seq == FEW)


@on_the_backend
def test_blocks_that_see_each_other_from_afar(qwen2, monkeypatch):
    blocks = torch.arange(MANY, device=DEVICE).expand(2, -1) // 9 % 4 - 1
    use_rule(monkeypatch, block_sequence_ids=blocks)
    check(qwen2, lambda model: train(model, padding_mask([MANY, 50], "right")))


@on_the_backend
def test_a_mask_function_without_gaps_stays_a_key_range(qwen2, calls, monkeypatch):
    use_rule(monkeypatch, or_mask_function=lambda b, h, i, j: j < 5)
    check(qwen2, lambda model: train(model, padding_mask([MANY, 50], "right")))
    assert calls[0]["bias"] is None and calls[0]["mask"] is None


@on_the_backend
def test_a_mask_function_on_packed_sequences(qwen2, monkeypatch):
    use_rule(monkeypatch, or_mask_function=lambda b, h, i, j: j % 7 == 2)
    lengths = (70, MANY - 70)  # the rule sees the second as it sees the first

    def together(model):
        logits = model(tokens(1, MANY), position_ids=positions(lengths)).logits
        return with_gradients(model, logits)

    def alone(model):
        return with_gradients(model, model(tokens(1, MANY).view(2, 70)).logits.view(1, MANY, -1))

    check(qwen2, together, alone)


@on_the_backend
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_mask_is_built_once_and_checkpointed(with_a_rule, reentrant, calls, monkeypatch):
    built, build = [], fa_core.block_mask
    monkeypatch.setattr(fa_core, "block_mask", lambda *x, **y: built.append(x) or build(*x, **y))

    def run(model):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        return train(model, gapped(MANY))

    check(language_model("qwen2"), run)
    assert (len(built), len(calls)) == (1, 4)
    assert len({call["mask"].bits.data_ptr() for call in calls}) == 1


@on_the_backend
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_a_mask_function(qwen2, with_a_rule, cache, calls):
    options = {"attention_mask": gapped(MANY), "cache_implementation": cache}
    check(qwen2, lambda model: generate(model, tokens(2, MANY), 3, **options))
    assert [call["mask"] is None for call in calls] == [False, True, True]


@on_the_backend
@torch.no_grad()
def test_a_mask_function_on_a_prompt_in_pieces(qwen2, with_a_rule):
    input_ids, mask = tokens(2, MANY), gapped(MANY)

    def run(model):
        past = model(input_ids[:, :FEW], mask[:, :FEW]).past_key_values
        logits = model(input_ids[:, FEW:], mask, past_key_values=past).logits
        return {"logits": logits[mask[:, FEW:].bool()]}

    check(qwen2, run)


def mask_with_the_rule(config, padding):
    embeddings = torch.empty(*padding.shape, 0, dtype=DTYPE, device=DEVICE)
    return masking_utils.create_causal_mask(
        config, embeddings, padding, None, and_mask_function=first_keys_and_window
    )


@on_the_backend
@torch.no_grad()
def test_a_mask_that_is_made_ahead_and_moved(qwen2):
    def run(model):
        mask = mask_with_the_rule(model.config, gapped(MANY)).cpu().clone().to(DEVICE)
        mask = mask.to(model.dtype) if mask.is_floating_point() else mask
        return {"logits": model(tokens(2, MANY), mask).logits[gapped(MANY).bool()]}

    check(qwen2, run)


def test_a_mask_that_was_made_for_other_tokens(qwen2):
    model = variant(qwen2, "fa_core")
    with pytest.raises(ValueError, match="attention_mask must reach the attention function as"):
        model(tokens(2, MANY - 1), mask_with_the_rule(model.config, gapped(MANY)))


@on_the_backend
@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_one_graph_for_padding_with_and_without_gaps(family):
    def run(model):
        compiled = torch.compile(model, fullgraph=True, backend=BACKEND)
        train(model, padding_mask([FEW, 5], "left"), compiled)
        with torch.compiler.set_stance("fail_on_recompile"):
            return train(model, gapped(FEW), compiled)

    check(language_model(family), run, lambda model: train(model, gapped(FEW)))


@on_the_backend
@pytest.mark.slow
@pytest.mark.both_ends
@pytest.mark.parametrize("seq", [FEW, MANY])
def test_one_graph_for_a_mask_function_at_any_size(qwen2, with_a_rule, seq):
    def run(model):
        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=BACKEND)
        train(model, gapped(2 * seq - 3, batch=3), compiled)
        with torch.compiler.set_stance("fail_on_recompile"):
            return train(model, gapped(seq), compiled)

    check(qwen2, run, lambda model: train(model, gapped(seq)))


@on_the_backend
def test_a_mask_function_in_a_checkpointed_graph(qwen2, with_a_rule):
    def run(model):
        model.train().gradient_checkpointing_enable()
        return train(model, gapped(MANY), torch.compile(model, fullgraph=True, backend=BACKEND))

    check(qwen2, run, lambda model: train(model, gapped(MANY)))


@on_the_backend
@pytest.mark.parametrize("seq", [FEW, MANY])
def test_a_mask_function_and_layers_that_are_compiled_one_by_one(qwen2, with_a_rule, seq):
    def run(model):
        model.model.layers[0].compile(fullgraph=True, dynamic=True, backend=BACKEND)
        train(model, gapped(2 * seq - 3, batch=3))
        with torch.compiler.set_stance("fail_on_recompile"):
            return train(model, gapped(seq))

    check(qwen2, run, lambda model: train(model, gapped(seq)))


@on_the_backend
def test_a_compiled_step_outlasts_the_first_gap(qwen2, with_a_rule):
    counter = CompileCounterWithBackend(BACKEND)
    config = CompileConfig(fullgraph=True, backend=lambda *graph: counter(*graph), mode=None)
    config._compile_all_devices = True

    def run(model, **compiling):
        return generate(model, tokens(2, 4), 7, cache_implementation="static", **compiling)

    check(qwen2, lambda model: run(model, compile_config=config, disable_compile=False), run)
    assert counter.frame_count == 1


@pytest.mark.parametrize("rule", [None, first_keys_and_window], ids=["padding", "function"])
def test_a_capture_honours_gaps_that_its_warm_up_lacked(rule, monkeypatch):
    config, layer = config_of("qwen2", attn_implementation="fa_core"), torch.nn.Module()
    qkv = torch.randn(3, 2, 2, MANY, 64, generator=torch.Generator().manual_seed(0))
    qkv, padding = qkv.to(DEVICE, DTYPE), torch.ones_like(gapped(MANY))

    def step():
        embeddings = qkv[0, :, 0]
        mask = masking_utils.create_causal_mask(
            config, embeddings, padding, None, and_mask_function=rule
        )
        return attention.forward(layer, *qkv, mask)[0]

    step()
    if DEVICE == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step()
        padding.copy_(gapped(MANY))
        graph.replay()
    else:
        padding.copy_(gapped(MANY))
        with monkeypatch.context() as patch:
            patch.setattr(checks, "is_capturing", lambda tensor: True)
            out = step()
    torch.testing.assert_close(out, step())
