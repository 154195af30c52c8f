"""Hopper's forward for head dims above 256."""
