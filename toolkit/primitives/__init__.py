"""Copies, products, tiles and barriers, for any kernel. Nothing here knows of softmax."""
