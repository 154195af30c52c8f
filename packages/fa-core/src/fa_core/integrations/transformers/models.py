"""The methods of transformers that `register` wraps. Each acts only for our implementation.

Methods are wrapped because `register_patch_mapping` misses models that are built by their
constructor or switched by `set_attn_implementation`, whose packed sequences would then leak.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fa_core import linear_package
from fa_core.integrations.transformers import intervals, masks, packing
from fa_core.integrations.transformers.checks import require

NAME = "fa_core"

Method = Callable[..., Any]

# Module, text model and linear-attention layer.
_HYBRIDS = (
    ("qwen3_5", "Qwen3_5TextModel", "Qwen3_5GatedDeltaNet"),
    ("qwen3_5_moe", "Qwen3_5MoeTextModel", "Qwen3_5MoeGatedDeltaNet"),
    ("qwen3_next", "Qwen3NextModel", "Qwen3NextGatedDeltaNet"),
)
# The layer sees neither the config nor the positions, so the model sends it this keyword.
_STARTS = "fa_core_starts"
_WOULD_LEAK = (
    "packed sequences would leak into each other in the linear-attention layers without "
    f"fa-linear: {linear_package.INSTALL_ADVICE}"
)


def refuse_own_attention() -> None:
    _wrap(PreTrainedModel, "get_correct_attn_implementation", _refusing_own_attention)


def reroute_linear_attention() -> None:
    wrap_layer = _refusing_packing if linear_package.load() is None else _running_fa_linear
    for name, model, layer in _HYBRIDS:
        module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
        _wrap(getattr(module, model), "forward", _sending_starts)
        _wrap(getattr(module, layer), "forward", wrap_layer)


def _wrap(owner: type, name: str, wrapper: Callable[[Method], Method]) -> None:
    stock = getattr(owner, name)
    if not hasattr(stock, "fa_core_stock"):
        method: Any = functools.wraps(stock)(wrapper(stock))
        method.fa_core_stock = stock
        setattr(owner, name, method)


def _refusing_own_attention(stock: Method) -> Method:
    """Some models accept any registered name, and then add its mask to scores of their own."""

    def choose(self: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention == NAME and _has_own_attention(type(self)):
            raise ValueError(
                f"{type(self).__name__} does not use transformers' attention interface, so it "
                f'cannot run with attn_implementation="{NAME}". If it is part of a larger model, '
                "give attn_implementation as a dict with an entry for each part"
            )
        return stock(self, requested_attention, *args, **kwargs)

    return choose


def _has_own_attention(model: Any) -> bool:
    # transformers judges a class by its file, which says nothing about a user's subclass.
    shipped = [cls for cls in model.__mro__ if cls.__module__.startswith("transformers.models.")]
    return bool(shipped) and not shipped[0]._can_set_attn_implementation()


def _sending_starts(stock: Method) -> Method:
    names = ("input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds")

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation == NAME:
            kwargs[_STARTS] = _starts_of_call({**dict(zip(names, args, strict=False)), **kwargs})
        return stock(self, *args, **kwargs)

    return forward


def _starts_of_call(inputs: Mapping[str, Any]) -> Tensor | None:
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    if tokens is None:
        return None  # the model raises
    batch, seq = tokens.shape[:2]
    mask, position_ids = inputs.get("attention_mask"), inputs.get("position_ids")
    if isinstance(mask, Tensor) and mask.ndim == 4 and not masks.is_ours(mask):
        cache = inputs.get("past_key_values")
        past = 0 if cache is None else cache.get_seq_length()
        own_key = torch.arange(seq, device=mask.device) + past
        masked = packing.starts_of_mask(intervals.of_dense(mask), own_key)
        marked = packing.find_starts(batch, seq, None, inputs)
        return masked if marked is None else masked | marked
    if position_ids is not None and position_ids.ndim == 3:
        # Of four rows the first counts tokens. The other three are coordinates in time and space.
        position_ids = position_ids[0] if position_ids.shape[0] == 4 else None
    return packing.find_starts(batch, seq, position_ids, inputs)


def _running_fa_linear(stock: Method) -> Method:
    from fa_core.integrations.transformers import gated_delta

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if _STARTS not in kwargs:
            return stock(self, *args, **kwargs)
        return gated_delta.forward(self, *args, starts=kwargs.pop(_STARTS), **kwargs)

    return forward


def _refusing_packing(stock: Method) -> Method:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        starts, mask = kwargs.pop(_STARTS, None), kwargs.get("attention_mask")
        if starts is not None:
            if mask is not None:  # positions also restart on and after padding
                starts = starts[:, 1:] & mask[:, 1:].bool() & mask[:, :-1].bool()
            require(~starts, _WOULD_LEAK)
        return stock(self, *args, **kwargs)

    return forward
