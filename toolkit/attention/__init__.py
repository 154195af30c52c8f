"""Attention, as far as it does not depend on how a GPU copies and multiplies."""
