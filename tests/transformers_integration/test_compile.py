"""One graph, and no waiting for the device."""

import contextlib

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import CompileConfig

from ..conformance.test_streams import synchronising_is_an_error
from .families import language_model
from .harness import (
    DEVICE,
    boundaries,
    check,
    one_by_one,
    padding_mask,
    positions,
    tokens,
    variant,
    with_gradients,
)
from .test_generate import generate

BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"

on_the_backend = pytest.mark.usefixtures("ran_on_the_expected_backend")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@on_the_backend
@pytest.mark.parametrize(("family", "checkpointing"), [("qwen3_5", True), ("gemma2", False)])
def test_a_new_packing_reuses_the_graph(family, checkpointing):
    lengths, input_ids = (2, 1, 12, 5), tokens(1, 20)

    def run(model):
        if checkpointing:
            model.train().gradient_checkpointing_enable()
        compiled = torch.compile(model, fullgraph=True, backend=BACKEND)
        compiled(input_ids, position_ids=positions([11, 9]), use_cache=False)
        with torch.compiler.set_stance("fail_on_recompile"):
            logits = compiled(input_ids, position_ids=positions(lengths), use_cache=False).logits
        return with_gradients(model, logits)

    check(language_model(family), run, one_by_one(input_ids, lengths))


@on_the_backend
def test_padded_batches_of_any_size_share_a_graph():
    def logits(model, lengths):
        mask = padding_mask(lengths, "left")
        return model(tokens(*mask.shape), mask, use_cache=False).logits[mask.bool()]

    @torch.no_grad()
    def run(model):
        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=BACKEND)
        logits(compiled, [11, 4, 6])
        with torch.compiler.set_stance("fail_on_recompile"):
            return {"logits": logits(compiled, [3, 14])}

    model = language_model("qwen2", num_hidden_layers=1)
    check(model, run, lambda model: {"logits": logits(model, [3, 14])})


@on_the_backend
def test_compiled_decoding_with_a_static_cache():
    counter = CompileCounterWithBackend(BACKEND)
    # `generate` copies its config, and would copy a counter that was not behind a function.
    config = CompileConfig(fullgraph=True, backend=lambda *graph: counter(*graph), mode=None)
    config._compile_all_devices = True
    options = {"attention_mask": padding_mask([6, 3], "left"), "cache_implementation": "static"}

    def run(model, **compiling):
        return generate(model, tokens(2, 6), 5, **options, **compiling)

    compiling = {"compile_config": config, "disable_compile": False}
    check(language_model("qwen3_5"), lambda model: run(model, **compiling), run)
    assert counter.frame_count == 1


def test_a_compiled_graph_asserts_on_a_mask_with_gaps():
    """Always on the CPU, because a GPU does not survive a failed assertion."""
    model = variant(language_model("qwen2", num_hidden_layers=1), "fa_core").cpu()
    compiled = torch.compile(model.requires_grad_(False), fullgraph=True, backend="aot_eager")
    input_ids = tokens(1, 4).cpu()
    compiled(input_ids, torch.tensor([[0, 1, 1, 1]]), use_cache=False)
    with pytest.raises(RuntimeError, match="must be consecutive"):
        compiled(input_ids, torch.tensor([[1, 0, 1, 1]]), use_cache=False)


@pytest.mark.parametrize(
    ("family", "marks"),
    [
        ("qwen2", "attention_mask"),
        ("gemma2", "attention_mask"),
        ("qwen3_5", "position_ids"),
        ("qwen3_5", "cu_seq_lens_q"),
    ],
)
def test_nothing_waits_for_the_device(family, marks):
    device = "cuda" if DEVICE == "cuda" else "meta"  # reading a meta tensor raises
    model, input_ids = variant(language_model(family), "fa_core"), tokens(1, 12).to(device)
    value = {
        "attention_mask": padding_mask([12, 9], "left")[1:],
        "position_ids": positions([5, 7]),
        "cu_seq_lens_q": boundaries([5, 7]),
    }[marks].to(device)
    model.to(device)

    def step():
        # With neither a mask nor a cache, transformers itself would read the positions.
        logits = model(input_ids, **{marks: value}, use_cache=marks != "attention_mask").logits
        return torch.autograd.grad(logits.sum(), model.get_input_embeddings().weight)[0]

    step()  # loads the kernels
    with synchronising_is_an_error() if device == "cuda" else contextlib.nullcontext():
        assert step().shape == model.get_input_embeddings().weight.shape
