"""Adapters for other libraries. Each imports its library, so `fa_linear` imports none of them."""
