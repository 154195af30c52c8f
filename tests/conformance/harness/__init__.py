"""Inputs, the oracle and the comparison that the conformance tests share."""

from .compare import assert_identical, assert_matches
from .inputs import (
    Inputs,
    as_latent,
    boundaries,
    dense_inputs,
    packed_inputs,
    with_dlse,
    with_key_indices,
    with_sinks,
)
from .key_ranges import KEY_RANGES, with_key_range
from .layouts import LAYOUTS
from .runner import attend, check, differentiate, run

# One head dim from each family of tile shapes.
MAIN_DIMS = (64, 128, 256)

__all__ = [
    "KEY_RANGES",
    "LAYOUTS",
    "MAIN_DIMS",
    "Inputs",
    "as_latent",
    "assert_identical",
    "assert_matches",
    "attend",
    "boundaries",
    "check",
    "dense_inputs",
    "differentiate",
    "packed_inputs",
    "run",
    "with_dlse",
    "with_key_indices",
    "with_key_range",
    "with_sinks",
]
