"""How a call on a KV cache is split, and its scratch memory. For host and device alike."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..primitives.sizes import Count, round_up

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


# A request has enough rows for the forward kernel if they outgrow a query tile here, and its tokens
# fill half of a fragment there, which holds one head.
PREFILL_MIN_TOKENS = 8
# With less than one part in this many of the GPU at work, splitting the keys is the faster.
PREFILL_IDLE_FACTOR = 3
# Percent of a block's share of the prefills. A longer decode could end after them, and is split.
JOIN_SHARE = 50
# Percent of the blocks that take such decodes first. So many keep memory busy.
DECODING_SHARE = 45
# Few long tiles fill the GPU unevenly, so the forward kernel splits keys too.
PREFILL_MAX_SPLITS = 4
PREFILL_MAX_WAVES = 4  # of split tiles, which bounds the scratch memory
PREFILL_TILE_COST = 256  # of starting and ending one, in keys
PREFILL_MERGE_COST = 8  # of merging a tile's splits, as a multiple of that


def is_prefill(tokens: Count, group: Count) -> Any:
    return (tokens >= PREFILL_MIN_TOKENS) & (tokens * group > ROWS)


class RequestTable:
    """The forward kernel's counters, then a row for each request and an empty one after them."""

    ROW_BYTES = 48

    @classmethod
    def row(cls, number: Count) -> Count:
        return (number + 1) * cls.ROW_BYTES

    @classmethod
    def size(cls, requests: int) -> int:
        return round_up(cls.row(requests + 2), 128)  # a search reads one row more


@dataclass(frozen=True)
class Partials:
    """A split's result is a row of fp32: the normalised output, then `row_max` and `row_sum`."""

    head_dim_v: int

    @property
    def sums(self) -> int:
        return 4 * self.head_dim_v

    def offset(self, row: Count) -> Count:
        return row * (self.sums + 16)
