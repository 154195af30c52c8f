"""Run the attention of transformers models on fa: `register()`, then `"fa_core"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from fa_core.integrations.transformers import attention, masks, models

__all__ = ["register"]


def register() -> None:
    """Make `attn_implementation="fa_core"` available. Calling it again does nothing more.

    With that implementation, the linear-attention layers of Qwen3.5 and Qwen3-Next run on
    fa-linear, if it is installed. Models with another implementation compute what they did before.
    """
    AttentionInterface.register(models.NAME, attention.forward)
    AttentionMaskInterface.register(models.NAME, masks.create)
    models.refuse_own_attention()
    models.reroute_linear_attention()
