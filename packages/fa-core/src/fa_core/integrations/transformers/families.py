"""What sets some families of models apart. The sweep in the tests finds and checks these lists."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

# The hybrids whose other layers are all delta-rule layers. `hybrids.py` finds them.
SEPARATED_HYBRIDS: set[str] = set()

# The lists name the directories under `transformers.models`.

# They compute with the mask before or instead of passing it on, so they get eager attention's.
_COMPUTE_WITH_MASK = frozenset(
    {
        *("bigbird_pegasus", "bridgetower", "deepseek_v4", "doge", "git", "lasr", "lightglue"),
        *("siglip2", "t5gemma2"),
    }
)
# Their indexer ranks single tokens, so it can be kept within a packed sequence.
_INDEX_TOKENS = frozenset(
    {"axk2", "deepseek_v32", "dots3_note", "glm_moe_dsa", "hy_v4", "hy_v4_vl", "mistral_large4"}
)
# They give the attention function their indexer's choice as `indices`.
_PASS_INDICES = _INDEX_TOKENS | {"glm5_next", "qwen4", "qwen4_exp", "qwen4_moe"}
# They mix tokens outside attention, though their `layer_types` do not say so.
_MIX_TOKENS = frozenset({"blt", "falcon_h1", "mobilebert", "sam3_lite_text"})
# They count positions through the whole row, whatever `position_ids` say.
_COUNT_POSITIONS = frozenset(
    {
        *("bart", "bigbird_pegasus", "blenderbot", "blenderbot_small", "marian", "mbart"),
        *("musicgen", "musicgen_melody", "pegasus", "plbart"),
    }
)

_PLAIN_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention")
# transformers renamed this kind when the indexer stopped reading a 4-D mask.
_INDEXED_BY_MASK, _INDEXED_BY_COUNTS = "deepseek_sparse_attention", "indexed_attention"
_TOWERS = ("vision_config", "audio_config", "audio_video_config")


def has_own_attention(model: Any) -> bool:
    # transformers judges a class by its file, which says nothing about a user's subclass.
    shipped = _shipped(model)
    return shipped is not None and not shipped._can_set_attn_implementation()


def module_of(model: type) -> ModuleType | None:
    return sys.modules.get((_shipped(model) or model).__module__)


def tables_of_layers(model: type) -> list[dict[str, Any]]:
    """The dicts in a model's file that hold an attention class for each implementation."""
    tables = [x for x in getattr(module_of(model), "__dict__", {}).values() if type(x) is dict]
    return [table for table in tables if isinstance(table.get("eager"), type)]


def computes_with_mask(config: Any) -> bool:
    return _family(type(config)) in _COMPUTE_WITH_MASK


def indexes_by_mask(config: Any) -> bool:
    return _INDEXED_BY_MASK in (getattr(config, "layer_types", None) or ())


def passes_indices(model: type) -> bool:
    return _family(model) in _PASS_INDICES


def is_tower(config: Any) -> bool:
    return getattr(config, "base_config_key", "") in _TOWERS


def obstacle_to_packing(model: Any) -> str | None:
    """Why cutting the attention would not give each packed sequence its own result."""
    config = model.config
    family = _family(type(config))
    if _family(type(getattr(config, "text_config", config))) in SEPARATED_HYBRIDS:
        return None
    if getattr(config, "is_encoder_decoder", False):
        return "its cross-attention sees all of them"
    layers = getattr(config, "layer_types", None) or ()
    indexed = (_INDEXED_BY_MASK, _INDEXED_BY_COUNTS) if family in _INDEX_TOKENS else ()
    has_others = any(layer not in (*_PLAIN_LAYERS, *indexed) for layer in layers)
    if has_others or family in _MIX_TOKENS or getattr(model, "_is_stateful", False):
        return "its layers mix tokens by other means than plain attention"
    return "it counts positions through the whole row" if family in _COUNT_POSITIONS else None


def _shipped(kind: type) -> Any:
    for cls in kind.__mro__:
        if cls.__module__.startswith("transformers.models."):
            return cls
    return None


def _family(kind: type) -> str:
    shipped = _shipped(kind)
    return "" if shipped is None else shipped.__module__.split(".")[2]
