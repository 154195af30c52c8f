"""How a call on a KV cache is split, and its scratch memory. For host and device alike."""

from __future__ import annotations

from dataclasses import dataclass

from ..primitives.sizes import Count

ROWS = 64  # of a query tile. A row is one token of one head, and a KV head's group is innermost.

MAX_SPLITS = 128
MIN_STEPS = 2  # key tiles in a split

# A deterministic request is split by its own size alone, so every request of a batch may be.
# These limits keep the scratch memory for that small.
DETERMINISTIC_MAX_SPLITS = 16
DETERMINISTIC_MIN_STEPS = 8
DETERMINISTIC_MAX_TOKENS = 4
# Beyond this much of it, the requests are served in rounds that reuse it.
ROUND_BYTES = 256 << 20


class RequestTable:
    """Eight int32 for each request, and for an empty one that follows the last."""

    ROW_BYTES = 32

    @classmethod
    def size(cls, requests: int) -> int:
        return (requests + 2) * cls.ROW_BYTES  # a search reads one row more


@dataclass(frozen=True)
class Partials:
    """A split's result is a row of fp32: the normalised output, then `row_max` and `row_sum`."""

    head_dim_v: int

    @property
    def sums(self) -> int:
        return 4 * self.head_dim_v

    def offset(self, row: Count) -> Count:
        return row * (self.sums + 16)
