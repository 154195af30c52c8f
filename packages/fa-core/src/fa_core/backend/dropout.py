"""Which weights dropout keeps: a hash of the seed and of a weight's place, never stored.

The reference and the kernels run this same arithmetic. `wrap` cuts an integer to 32 unsigned bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

__all__ = ["joined", "key_part", "row_bits", "row_part", "threshold", "weight_bits"]

Wrap = Callable[[Any], Any]


def threshold(probability: float) -> int:
    """A weight is kept if its bits are at least this."""
    return min(round(probability * 2**32), 2**32 - 1)


def row_bits(seed: Any, token: Any, head: Any, wrap: Wrap) -> Any:
    """`token` counts the query rows of the whole call."""
    return _mix(wrap(_mix(wrap(seed[0] ^ token), wrap) + seed[1] + head * 0x632BE5AB), wrap)


def weight_bits(row: Any, key: Any, wrap: Wrap) -> Any:
    """`key` counts within the sequence."""
    return joined(row_part(row), key_part(key, wrap), wrap)


def row_part(row: Any) -> Any:
    """The work of `weight_bits` that all of a row's weights share."""
    return row ^ (row >> 16)


def key_part(key: Any, wrap: Wrap) -> Any:
    return row_part(wrap(key * 0x61C88647))


def joined(row: Any, key: Any, wrap: Wrap) -> Any:
    """`weight_bits`, from the two parts."""
    return _scramble(row ^ key, wrap)


def _mix(x: Any, wrap: Wrap) -> Any:
    return _scramble(x ^ (x >> 16), wrap)


def _scramble(x: Any, wrap: Wrap) -> Any:
    # Constants from Chris Wellons's hash prospector (public domain). Being below 2^31, they
    # cannot overflow the reference's int64.
    x = wrap(x * 0x21F0AAAD)
    x = wrap((x ^ (x >> 15)) * 0x735A2D97)
    return x ^ (x >> 15)
