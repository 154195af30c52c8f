"""Continuous batching: `generate_batch` and its paged cache."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers import AttentionInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager, continuous_api

import fa_core
from fa_core.integrations.transformers import keywords, models

# A model has this name while it is batched. It has no mask function, so no mask is built.
NAME = "fa_core_paged"

_KNOWN = (
    *("position_ids", "max_seqlen_q", "max_seqlen_k", "logits_indices", "logits_processor_args"),
    *("read_index", "write_index"),
)


def take_over_continuous_batching() -> None:
    AttentionInterface.register(NAME, forward)
    models.wrap(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _switching_to_ours)
    if hasattr(continuous_api, "hook_cached_tensor_meta"):  # not in 5.17
        models.wrap(continuous_api, "hook_cached_tensor_meta", _unbatched)


def _switching_to_ours(stock: models.Method) -> models.Method:
    """Left alone, transformers replaces our name with FlashAttention's, or refuses it."""

    def switch(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation == models.NAME:
            model.set_attn_implementation(NAME)
            self._original_attn_impl = models.NAME  # which the manager restores when it stops
        elif model.config._attn_implementation != NAME:
            stock(self, model, *args, **kwargs)

    return switch


def _unbatched(stock: models.Method) -> models.Method:
    """The trial run that sizes the cache is an ordinary call of the model."""

    def trial(model: Any, *args: Any, **kwargs: Any) -> Any:
        if model.config._attn_implementation != NAME:
            return stock(model, *args, **kwargs)
        model.set_attn_implementation(models.NAME)
        result = stock(model, *args, **kwargs)
        model.set_attn_implementation(NAME)
        return result

    return trial


def forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cache: Any = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | dict[str, Tensor] | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From `(1, heads, tokens, dim)` to `(1, tokens, heads, dim)`, for requests end to end."""
    if cu_seq_lens_q is None or cu_seq_lens_k is None:
        raise ValueError(
            "this model is set up for continuous batching: stop its manager, or call "
            f'set_attn_implementation("{models.NAME}")'
        )
    keywords.refuse_unknown(
        {**kwargs, "attention_mask": attention_mask}, _KNOWN, f"a batched {type(module).__name__}"
    )
    kind = _kind_of_layer(module)
    if kind == "sliding_attention" and sliding_window is None:  # some models leave it to the mask
        sliding_window = module.config.sliding_window
    if cache is None:  # the layer has gathered the keys itself, as newer releases do
        k, v = key[0].transpose(0, 1), value[0].transpose(0, 1)
    else:
        indices = kwargs["read_index"], kwargs["write_index"]
        k, v = cache.update(key, value, module.layer_idx, *indices)
    if isinstance(cu_seq_lens_k, dict):
        cu_seq_lens_k = cu_seq_lens_k[kind]
    options: dict[str, Any] = {
        "causal": bool(getattr(module, "is_causal", True) if is_causal is None else is_causal),
        "window": None if sliding_window is None else (sliding_window - 1, sliding_window - 1),
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout_p": dropout if module.training and dropout > 0 else 0,
    }
    q = query[0].transpose(0, 1)
    return fa_core.attention_varlen(q, k, v, cu_seq_lens_q, cu_seq_lens_k, **options)[None], None


def _kind_of_layer(module: Any) -> str:
    """As the paged cache reads it from the config."""
    if kinds := getattr(module.config, "layer_types", None):
        kind = kinds[module.layer_idx]
    else:
        is_sliding = getattr(module.config, "sliding_window", None) is not None
        kind = "sliding_attention" if is_sliding else "full_attention"
    if kind not in ("full_attention", "sliding_attention"):
        raise NotImplementedError(f"fa_core does not support {kind} layers in continuous batching")
    return kind
