"""Attention on a KV cache: the host side of `attention_with_kvcache`."""
