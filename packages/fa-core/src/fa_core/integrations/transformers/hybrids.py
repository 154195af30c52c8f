"""Sending the linear-attention layers of Qwen's hybrids to fa-linear."""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any

import torch
from torch import Tensor

from fa_core.integrations.transformers import calls, checks, families, keywords, models, packing
from fa_core.integrations.transformers.models import Method

# The layer sees neither the config nor the positions, so the model sends it these keywords.
STARTS, FAULTS = "fa_core_starts", "fa_core_faults"
# transformers renamed the cache from the second name to the first, and accepts both.
_LAYER_CACHE, _MODEL_CACHE = ("cache", "cache_params"), ("cache", "past_key_values")
# The last two concern only the softmax layers.
_KNOWN = (*_LAYER_CACHE, *keywords.MARKS_OF_PACKING, "is_causal", "deterministic")
_WOULD_LEAK = (
    "packed sequences would leak into each other in the linear-attention layers without "
    "fa-linear: run `pip install ./packages/fa-core ./packages/fa-linear` in a checkout of fa"
)


def reroute_linear_attention() -> None:
    wrap_model = functools.partial(models.keeping_sequences_apart, for_layers=_for_layers)
    wrap_layer = _running_fa_linear if _has_fa_linear() else _refusing_packing
    for name, model, layer in families.ON_FA_LINEAR:
        module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
        models.wrap(getattr(module, model), "forward", wrap_model)
        models.wrap(getattr(module, layer), "forward", wrap_layer)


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
    from fa_linear.integrations.transformers import gated_delta_net_forward

    names = tuple(inspect.signature(stock).parameters)[1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if STARTS not in kwargs:
            return stock(self, *args, **kwargs)
        inputs = {**dict(zip(names, args, strict=False)), **kwargs}
        hidden_states = checks.spoiled(inputs.pop("hidden_states"), inputs.pop(FAULTS))
        mask, starts = inputs.pop("attention_mask", None), inputs.pop(STARTS)
        keywords.refuse_unknown(inputs, _KNOWN, type(self).__name__)
        return gated_delta_net_forward(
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
