"""Drop-in modules for FlashAttention: `fa2`, `fa3`, `fa4` and `vllm`. The others serve them."""

from fa_core.compat.aliases import install

__all__ = ["install"]
