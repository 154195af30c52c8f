"""Hopper's forward and backward for head dims above 256."""
