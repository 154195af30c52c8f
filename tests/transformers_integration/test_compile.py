"""One graph, and no waiting for the device."""

import contextlib

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, CompileConfig, DynamicCache, masking_utils

from fa_core.integrations.transformers import encoding

from ..conformance.test_streams import synchronising_is_an_error
from .families import build, config_of, language_model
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
@pytest.mark.parametrize(
    ("family", "layers", "side"), [("qwen3_5", 2, "left"), ("qwen2", 1, "right")]
)
def test_compiled_decoding_with_a_static_cache(family, layers, side):
    counter = CompileCounterWithBackend(BACKEND)
    # `generate` copies its config, and would copy a counter that was not behind a function.
    config = CompileConfig(fullgraph=True, backend=lambda *graph: counter(*graph), mode=None)
    config._compile_all_devices = True
    options = {"attention_mask": padding_mask([6, 3], side), "cache_implementation": "static"}

    def run(model, **compiling):
        return generate(model, tokens(2, 6), 5, **options, **compiling)

    compiling = {"compile_config": config, "disable_compile": False}
    check(
        language_model(family, num_hidden_layers=layers), lambda model: run(model, **compiling), run
    )
    assert counter.frame_count == 1


def test_a_packed_mask_is_known_to_be_causal_in_a_graph():
    config = config_of("qwen2", attn_implementation="fa_core")
    create = torch.compile(masking_utils.create_causal_mask, fullgraph=True, backend="eager")
    mask = create(config, torch.empty(1, 9, 0, device=DEVICE), None, None, positions([4, 5]))
    assert encoding.decode(mask, 9, 9).causal


@on_the_backend
@pytest.mark.slow
@torch.no_grad()
def test_a_hybrid_compiles_for_padded_batches_of_growing_length():
    """The second length is dynamic, which makes Inductor split any running sum on a GPU."""

    def run(model, forward):
        results = {}
        for seq in (70, 133):
            mask = padding_mask([seq, seq - 9, 5], "left")
            position_ids = (mask.cumsum(1) - 1).clamp(min=0)
            logits = forward(tokens(3, seq), mask, position_ids, use_cache=False).logits
            results[str(seq)] = logits[mask.bool()]
        return results

    graphs = CompileCounterWithBackend(BACKEND)
    check(
        language_model("qwen3_5"),
        lambda model: run(model, torch.compile(model, fullgraph=True, backend=graphs)),
        lambda model: run(model, model),
    )
    assert graphs.frame_count == 2
    assert not any("cumsum" in graph.code for graph in graphs.graphs)


@on_the_backend
@torch.no_grad()
def test_layers_that_are_compiled_one_by_one():
    def run(model):
        mask = padding_mask([9, 4], "left")
        return {"logits": model(tokens(2, 9), mask, use_cache=False).logits[mask.bool()]}

    def compiled(model):
        for layer in model.model.layers:
            layer.compile(fullgraph=True, backend=BACKEND)
        return run(model)

    check(language_model("qwen2", num_hidden_layers=1), compiled, run)


@pytest.mark.parametrize(
    ("family", "marks"),
    [
        ("qwen2", "position_ids"),
        ("gemma2", "position_ids"),
        ("qwen3_5", "position_ids"),
        ("qwen3_5", "cu_seq_lens_q"),
    ],
)
def test_nothing_waits_for_the_device(family, marks):
    device = "cuda" if DEVICE == "cuda" else "meta"  # reading a meta tensor raises
    model, input_ids = variant(language_model(family), "fa_core"), tokens(1, 12).to(device)
    value = {
        "position_ids": positions([5, 7]),
        "cu_seq_lens_q": boundaries([5, 7]),
    }[marks].to(device)
    model.to(device)

    def step():
        # With neither a mask nor a cache, transformers itself would read the positions. Its
        # cache for a sliding window waits too, so Gemma gets a plain one.
        cache = DynamicCache() if family == "gemma2" else None
        logits = model(input_ids, **{marks: value}, past_key_values=cache, use_cache=True).logits
        return torch.autograd.grad(logits.sum(), model.get_input_embeddings().weight)[0]

    step()  # loads the kernels
    with synchronising_is_an_error() if device == "cuda" else contextlib.nullcontext():
        assert step().shape == model.get_input_embeddings().weight.shape


@pytest.mark.parametrize(("family", "kinds_of_layer"), [("qwen2", 1), ("gemma2", 2)])
def test_padding_is_read_once_for_each_kind_of_layer(family, kinds_of_layer):
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += op is torch.ops.aten._local_scalar_dense.default
            return op(*args, **(kwargs or {}))

    layers = {"layer_types": 2 * config_of(family).layer_types, "num_hidden_layers": 4}
    model = build(AutoModelForCausalLM.from_config, config_of(family, **layers))
    model, inputs = variant(model, "fa_core"), (tokens(2, 12), padding_mask([12, 9], "left"))
    model(*inputs, use_cache=False)  # loads the kernels
    with Reads() as reads:
        model(*inputs, use_cache=False)
    assert reads.count == kinds_of_layer
