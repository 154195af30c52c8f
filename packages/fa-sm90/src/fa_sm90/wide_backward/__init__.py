"""Hopper's backward for head dims above 256."""
