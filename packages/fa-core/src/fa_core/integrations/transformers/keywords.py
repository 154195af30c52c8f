"""The keywords that reach our functions without being their parameters.

Models pass whatever they do not use down to every layer. One that is not named here might change
the result, as a renamed cache would, so it is refused.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

MARKS_OF_PACKING = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")

_harmless = {
    # What to return, and the loss.
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    *("labels", "shift_labels", "num_items_in_batch", "ignore_index", "logits_to_keep"),
    *("return_shared_kv_states", "debug_io", "debug_io_dir", "prune_layers"),
    # Already applied to the queries, keys and mask that a layer gets.
    *("use_cache", "cache_position", "position_embeddings", "token_type_ids", "mm_token_type_ids"),
    # Inputs that were embedded before the first layer, or that are for another part of the model.
    *("input_ids", "special_tokens_mask", "offset_mapping", "length", "rope_deltas"),
    *("pixel_values", "pixel_values_videos", "image_sizes", "interpolate_pos_encoding"),
    *("grid_thw", "image_grid_thw", "video_grid_thw", "second_per_grid_ts"),
    *("vision_feature_layer", "vision_feature_select_strategy", "vision_aspect_ratio"),
    # Bounds on the lengths of packed sequences, which the kernels do not need.
    *("max_length_q", "max_length_k"),
}


def ignore(names: Iterable[str]) -> None:
    listed = list(names)
    if isinstance(names, str) or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"ignored_arguments must be a list of names, got {names!r}")
    _harmless.update(listed)


def refuse_unknown(given: Mapping[str, Any], known: Collection[str], receiver: str) -> None:
    for name, value in given.items():
        if value is not None and name not in known and name not in _harmless:
            raise NotImplementedError(
                f"fa_core does not know the argument {name} that {receiver} got. If it does not "
                f"concern attention, call register(ignored_arguments=[{name!r}]); otherwise use "
                "another attn_implementation"
            )
