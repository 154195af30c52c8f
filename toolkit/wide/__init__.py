"""Attention with head dims above 256 or with chosen keys. Warps share the columns of a row."""
