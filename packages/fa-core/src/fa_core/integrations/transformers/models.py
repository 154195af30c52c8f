"""The methods of transformers that are wrapped for every family. Each acts only for our name.

Methods are wrapped because `register_patch_mapping` misses models that are built by their
constructor or switched by `set_attn_implementation`, whose packed sequences would then leak.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from fa_core.integrations.transformers import calls, checks, families, indexers, shared_layers
from fa_core.integrations.transformers.wrapping import NAME, Method, wrap

__all__ = ["NAME", "Method", "keeping_sequences_apart", "watch_choice_of_attention", "wrap"]


def watch_choice_of_attention() -> None:
    wrap(PreTrainedModel, "get_correct_attn_implementation", _preparing_model)


def _preparing_model(stock: Method) -> Method:
    def choose(self: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention == NAME:
            # Some models accept any registered name, and add its mask to scores of their own.
            if families.has_own_attention(type(self)):
                _refuse_own_attention(type(self).__name__)
            for table in families.tables_of_layers(type(self)):
                table.setdefault(NAME, _refusing_layer(table["eager"].__name__))
            _wrap_model(type(self))
        return stock(self, requested_attention, *args, **kwargs)

    return choose


def _wrap_model(model: type) -> None:
    module, for_layers = families.module_of(model), None
    if families.passes_indices(model):
        if hasattr(module, "build_attention_mask_from_topk"):
            wrap(module, "build_attention_mask_from_topk", indexers.without_a_mask)
        if hasattr(module, "select_indexer_tokens"):
            wrap(module, "select_indexer_tokens", indexers.within_own_sequence)
            for_layers = indexers.for_layers
    # `set_attn_implementation` does not come here for an inner model with the same config.
    for kind in getattr(module, "__dict__", {}).values():
        if isinstance(kind, type) and shared_layers.METHOD in vars(kind):
            wrap(kind, shared_layers.METHOD, shared_layers.slicing_our_masks)
    wrap(model, "forward", functools.partial(keeping_sequences_apart, for_layers=for_layers))


def _refusing_layer(name: str) -> Method:
    return lambda *args, **kwargs: _refuse_own_attention(name)


def _refuse_own_attention(name: str) -> None:
    raise ValueError(
        f"{name} does not use transformers' attention interface, so it cannot run with "
        f'attn_implementation="{NAME}". If it is part of a larger model, give attn_implementation '
        "as a dict with an entry for each part"
    )


def keeping_sequences_apart(
    stock: Method, for_layers: Callable[[calls.ModelCall], dict[str, Any]] | None = None
) -> Method:
    """A model's `forward` that publishes its call, and refuses a packing that would leak."""
    names = tuple(inspect.signature(stock).parameters)[1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation != NAME:
            return stock(self, *args, **kwargs)
        call = calls.ModelCall(self.config, {**dict(zip(names, args, strict=False)), **kwargs})
        if call.is_marked() and (obstacle := families.obstacle_to_packing(self)):
            _refuse_packing(self, call, obstacle)
        if for_layers is not None:
            kwargs.update(for_layers(call))
        outer = calls.current()
        calls.make_current(call)
        try:
            result = stock(self, *args, **kwargs)
        finally:
            calls.make_current(outer)
        if call.is_marked():
            if not call.is_kept_apart and not call.has_finished_mask():
                _refuse_packing(self, call, "their boundaries do not reach its attention")
            if outer is not None:
                outer.is_kept_apart = True
        return result

    return forward


def _refuse_packing(model: Any, call: calls.ModelCall, obstacle: str) -> None:
    starts = call.starts()
    if starts is not None:
        # Inductor pastes this into source code, so it holds no quotes.
        message = (
            f"fa_core cannot keep packed sequences apart in {type(model).__name__}: {obstacle}. "
            "Pad the batch instead. If these position_ids mark no packing, call "
            "register(packing_by_positions=False)"
        )
        checks.require(~starts, message)
