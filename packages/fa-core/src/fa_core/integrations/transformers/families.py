"""What sets some families of models apart. The sweep in the tests finds and checks these lists."""

from __future__ import annotations

from typing import Any

# Module, text model and linear-attention layer of the hybrids that run on fa-linear.
ON_FA_LINEAR = (
    ("qwen3_5", "Qwen3_5TextModel", "Qwen3_5GatedDeltaNet"),
    ("qwen3_5_moe", "Qwen3_5MoeTextModel", "Qwen3_5MoeGatedDeltaNet"),
    ("qwen3_next", "Qwen3NextModel", "Qwen3NextGatedDeltaNet"),
)
_SEPARATED_HYBRIDS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")

# The lists name the directories under `transformers.models`.

# They use the attention interface in some layers and code of their own in others.
_PARTLY_OWN_ATTENTION = frozenset({"git", "sam", "sam_hq"})
# They compute with the mask before or instead of passing it on, so they get eager attention's.
_COMPUTE_WITH_MASK = frozenset({"bigbird_pegasus", "bridgetower", "doge", "t5gemma2"})
# They mix tokens outside attention, though their `layer_types` do not say so.
_MIX_TOKENS = frozenset({"falcon_h1"})
# They count positions through the whole row, whatever `position_ids` say.
_COUNT_POSITIONS = frozenset({"bart"})

_PLAIN_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention")
_TOWERS = ("vision_config", "audio_config", "audio_video_config")


def has_own_attention(model: Any) -> bool:
    # transformers judges a class by its file, which says nothing about a user's subclass.
    shipped = _shipped(model)
    if shipped is None:
        return False
    return _family(model) in _PARTLY_OWN_ATTENTION or not shipped._can_set_attn_implementation()


def computes_with_mask(config: Any) -> bool:
    return _family(type(config)) in _COMPUTE_WITH_MASK


def is_tower(config: Any) -> bool:
    return getattr(config, "base_config_key", "") in _TOWERS


def obstacle_to_packing(config: Any) -> str | None:
    """Why cutting the attention would not give each packed sequence its own result."""
    family = _family(type(config))
    if family in _SEPARATED_HYBRIDS:
        return None
    if getattr(config, "is_encoder_decoder", False):
        return "its cross-attention sees all of them"
    layers = getattr(config, "layer_types", None) or ()
    if family in _MIX_TOKENS or any(layer not in _PLAIN_LAYERS for layer in layers):
        return "it has layers other than attention that mix tokens"
    return "it counts positions through the whole row" if family in _COUNT_POSITIONS else None


def _shipped(kind: type) -> Any:
    for cls in kind.__mro__:
        if cls.__module__.startswith("transformers.models."):
            return cls
    return None


def _family(kind: type) -> str:
    shipped = _shipped(kind)
    return "" if shipped is None else shipped.__module__.split(".")[2]
