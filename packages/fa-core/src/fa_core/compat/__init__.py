"""Drop-in modules for FlashAttention: `fa2`, `fa3` and `fa4`. The other modules here serve them."""
