"""One block reads the lengths, splits each request's keys, and writes the table.

It clamps `cu_seqlens_q` and `cache_seqlens`, so later kernels can trust what they read.
"""

import operator
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint64, cute

from ..primitives import scan
from ..primitives.scalar import ceil_div, clamp, divide, larger, select, smaller, thread_index
from . import split_kv
from .call import RequestRow, Requests, follow_previous_kernel

_MAX_STEPS = (1 << 30) - 1  # a total that reaches this stays there, and nothing is split


@dataclass(frozen=True)
class SplitPlanner:
    requests: Requests
    cache_seqlens: cute.Tensor
    cu_seqlens_q: Any
    appended: Int32  # tokens for each request; if packed, any number but 0 means one a query
    capacity: Int32
    window_left: Int32
    heads: Int32
    kv_heads: Int32
    resident_blocks: Int32
    max_splits: Int32
    deterministic: Int32
    tile_keys: Constexpr[int]

    def measure(self, number: Int32, last_start: Int32) -> tuple[RequestRow, Int32]:
        """A request without its splits, and the start of this round's last request."""
        requests, zero = self.requests, Int32(0)
        if requests.packed:
            start, end = (self._bound(number + ahead) for ahead in range(2))
            before, last_start = scan.exclusive(start, last_start, larger)
            start = larger(start, before)
            tokens = larger(end - start, 0)
            appended = select(self.appended != 0, tokens, 0)
        else:
            start = smaller(number, requests.count) * requests.seq
            tokens = select(number < requests.count, requests.seq, 0)
            appended = self.appended
        old = clamp(self.cache_seqlens[smaller(number, requests.count - 1)], 0, self.capacity)
        keys = old + smaller(appended, self.capacity - old)
        reached = keys - larger(larger(keys - tokens, 0) - self.window_left, 0)
        steps = ceil_div(reached, self.tile_keys)
        return RequestRow(start, zero, zero, zero, tokens, old, keys, steps), last_start

    def tiles(self, request: RequestRow) -> Int32:
        group = divide(self.heads, self.kv_heads)[0]
        return ceil_div(request.tokens * group, split_kv.ROWS) * self.kv_heads

    def cost(self, request: RequestRow) -> Int32:
        steps = Int64(self.tiles(request)) * Int64(request.steps)
        return Int32(select(steps < _MAX_STEPS, steps, _MAX_STEPS))

    def splits(self, request: RequestRow, total_steps: Int32) -> Int32:
        """Its share of the resident blocks, rounded down: the split requests fit in one wave."""
        share = Uint64(request.steps) * Uint64(self.resident_blocks)
        share = share // Uint64(larger(total_steps, 1))
        is_split = (total_steps < _MAX_STEPS) & (request.tokens > 0)
        balanced = select(is_split, Int32(share), 1)
        balanced = smaller(balanced, divide(request.steps, split_kv.MIN_STEPS)[0])
        alone = divide(request.steps, split_kv.DETERMINISTIC_MIN_STEPS)[0]
        alone = select(request.tokens <= split_kv.DETERMINISTIC_MAX_TOKENS, alone, 1)
        return clamp(select(self.deterministic != 0, alone, balanced), 1, self.max_splits)

    def _bound(self, number: Int32) -> Int32:
        given = self.cu_seqlens_q[smaller(number, self.requests.count)]
        return clamp(given, 0, self.requests.seq)


def launch(planner: SplitPlanner, overlaps_launches: bool, stream: Any) -> None:
    _plan_kernel(planner, overlaps_launches).launch(
        grid=1, block=scan.THREADS, smem=scan.SHARED_BYTES, stream=stream
    )


@cute.kernel
def _plan_kernel(planner: SplitPlanner, overlaps_launches: Constexpr[bool]) -> None:
    follow_previous_kernel(overlaps_launches)
    rows = planner.requests.count + 1
    last_start = Int32(0)
    total_steps = Int32(0)
    for first in cutlass.range(0, rows, scan.THREADS, unroll=1):
        last_start, total_steps = _measure(planner, first + thread_index(), last_start, total_steps)
    items = Int32(0)
    partials = Int32(0)
    for first in cutlass.range(0, rows, scan.THREADS, unroll=1):
        items, partials = _split(planner, first + thread_index(), total_steps, items, partials)


def _measure(
    planner: SplitPlanner, number: Int32, last_start: Int32, total_steps: Int32
) -> tuple[Int32, Int32]:
    request, last_start = planner.measure(number, last_start)
    planner.requests.write(number, request)
    return last_start, scan.exclusive(planner.cost(request), total_steps, _add_steps)[1]


def _split(
    planner: SplitPlanner, number: Int32, total_steps: Int32, items: Int32, partials: Int32
) -> tuple[Int32, Int32]:
    # Threads past the end read the last row, which has no tokens whatever else is written to it.
    request = planner.requests.read(smaller(number, planner.requests.count))
    splits = planner.splits(request, total_steps)
    own_partials = select(splits > 1, request.tokens * planner.heads * splits, 0)
    first_item, items = scan.exclusive(planner.tiles(request) * splits, items, operator.add)
    first_partial, partials = scan.exclusive(own_partials, partials, operator.add)
    planned = request._replace(first_item=first_item, first_partial=first_partial, splits=splits)
    planner.requests.write(number, planned)
    return items, partials


def _add_steps(a: Int32, b: Int32) -> Int32:
    return smaller(a + b, _MAX_STEPS)
