"""Adapters for other libraries. Each imports its library, so `fa_core` imports none of them."""
