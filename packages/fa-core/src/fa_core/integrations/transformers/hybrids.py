"""Sending the delta-rule layers of hybrid models to fa-linear."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from fa_core.integrations.transformers import calls, checks, families, keywords, models, packing
from fa_core.integrations.transformers.models import Method

# The layer sees neither the config nor the positions, so the model sends it these keywords.
STARTS, FAULTS = "fa_core_starts", "fa_core_faults"
# transformers renamed the cache from the second name to the first, and accepts both.
_LAYER_CACHE, _MODEL_CACHE = ("cache", "cache_params"), ("cache", "past_key_values")
# The last two concern only the softmax layers.
_KNOWN = (*_LAYER_CACHE, *keywords.MARKS_OF_PACKING, "is_causal", "deterministic")
# A delta-rule layer calls one of these, and the text model that holds it calls the next.
_CHUNKED_RULES = {"torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"}
_RECURRENT_MASK = "create_recurrent_attention_mask"
# Modules that would still see across a packing: a sparse choice of keys, and n-gram embeddings.
_OTHER_MIXERS = re.compile("Indexer|NGram")
_WOULD_LEAK = (
    "packed sequences would leak into each other in the linear-attention layers without an "
    "fa-linear that knows them: run `pip install ./packages/fa-core ./packages/fa-linear` in a "
    "checkout of fa"
)


def reroute_linear_attention() -> None:
    wrap_model = functools.partial(models.keeping_sequences_apart, for_layers=_for_layers)
    wrap_layer = _running_fa_linear if _has_fa_linear() else _refusing_packing
    for family in _delta_rule_families():
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        classes = [x for x in vars(module).values() if _is_module_of(x, module.__name__)]
        text_models = [x for x in classes if _RECURRENT_MASK in _names_in_forward(x)]
        layers = [x for x in classes if _CHUNKED_RULES & _names_in_forward(x)]
        if not (text_models and layers):
            continue
        for model in text_models:
            models.wrap(model, "forward", wrap_model)
        for layer in layers:
            models.wrap(layer, "forward", wrap_layer)
        if not any(_OTHER_MIXERS.search(x.__name__) for x in classes):
            families.SEPARATED_HYBRIDS.add(family)


@functools.cache
def _delta_rule_families() -> list[str]:
    """By their sources, because importing every family would take a minute."""
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    sources = (
        (x.parent.name, x.read_bytes()) for x in files if x.stem == f"modeling_{x.parent.name}"
    )
    return [name for name, text in sources if any(x.encode() in text for x in _CHUNKED_RULES)]


def _is_module_of(value: Any, file: str) -> bool:
    return (
        isinstance(value, type) and issubclass(value, torch.nn.Module) and value.__module__ == file
    )


def _names_in_forward(kind: Any) -> set[str]:
    return set(inspect.unwrap(kind.forward).__code__.co_names)


def _has_fa_linear() -> bool:
    """If it is installed but broken, its own exception is raised."""
    try:
        importlib.import_module("fa_linear")
    except ModuleNotFoundError as error:
        if error.name != "fa_linear":
            raise
        return False
    return True


def _for_layers(call: calls.ModelCall) -> dict[str, Any]:
    starts, faults = call.starts(), None
    if call.tokens is not None and call.has_dense_mask():
        cache = _first_given(call.inputs, _MODEL_CACHE)
        past = 0 if cache is None else cache.get_seq_length()
        own_key = torch.arange(call.tokens.shape[1], device=call.mask.device) + past
        masked, faults = packing.starts_of_mask(call.mask, own_key)
        starts = masked if starts is None else masked | starts
    return {STARTS: starts, FAULTS: faults}


def _first_given(inputs: Any, names: tuple[str, str]) -> Any:
    return inputs.get(names[1]) if inputs.get(names[0]) is None else inputs[names[0]]


def _running_fa_linear(stock: Method) -> Method:
    from fa_linear.integrations import transformers as linear

    # Up to 0.5, fa-linear knew only the layers of Qwen, and could not say so.
    knows_layer = getattr(linear, "knows_layer", lambda layer: hasattr(layer, "out_proj"))
    names, refusing = tuple(inspect.signature(stock).parameters)[1:], _refusing_packing(stock)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if STARTS not in kwargs:
            return stock(self, *args, **kwargs)
        if not knows_layer(self):
            return refusing(self, *args, **kwargs)
        inputs = {**dict(zip(names, args, strict=False)), **kwargs}
        hidden_states = checks.spoiled(inputs.pop("hidden_states"), inputs.pop(FAULTS))
        mask, starts = inputs.pop("attention_mask", None), inputs.pop(STARTS)
        keywords.refuse_unknown(inputs, _KNOWN, type(self).__name__)
        return linear.gated_delta_net_forward(
            self,
            hidden_states,
            cache=_first_given(inputs, _LAYER_CACHE),
            padding_mask=mask,
            starts=starts,
            cu_seqlens=inputs.get("cu_seq_lens_q"),
        )

    return forward


def _refusing_packing(stock: Method) -> Method:
    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        starts, mask = kwargs.pop(STARTS, None), kwargs.get("attention_mask")
        if starts is not None:
            if mask is not None:  # a start matters only with real tokens on both sides
                real = mask.bool()
                before = real.cummax(1).values.roll(1, 1)  # a row's first token is no start
                starts = starts & before & real.flip(1).cummax(1).values.flip(1)
            checks.require(~starts, _WOULD_LEAK)
        hidden_states = checks.spoiled(hidden_states, kwargs.pop(FAULTS, None))
        return stock(self, hidden_states, *args, **kwargs)

    return forward
