"""One block reads the lengths, routes and splits the requests, and writes the table.

It clamps the boundaries and the lengths, so later kernels can trust what they read.
"""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint64, cute

from ..primitives import scan
from ..primitives.dependent_launch import follow_previous_kernel
from ..primitives.fragment import FRAGMENT_ROWS
from ..primitives.memory import load_or, store_if
from ..primitives.scalar import ceil_div, clamp, divide, larger, select, smaller, thread_index
from ..primitives.sequence_table import SequenceTable
from . import split_kv
from .arguments import Routing, SplitLimits
from .call import RequestRow, Requests

_MAX_STEPS = (1 << 30) - 1  # a total that reaches this stays there, and nothing is split
_LONGEST_STEPS = 1 << 14  # of a tile, as far as `prefill_splits` tells

Pair = tuple[Int32, Int32]


class PrefillTotals(NamedTuple):
    tokens: Int32
    tiles: Int32  # of all heads
    steps: Int32


@dataclass(frozen=True)
class SplitPlanner:
    requests: Requests
    limits: SplitLimits
    routing: Routing
    lengths: Int64
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    appended: Int32  # tokens for each request; if packed, any number but 0 means one a query
    window_left: Int32
    heads: Int32
    kv_heads: Int32
    tile_keys: Constexpr[int]
    chosen_keys: Any = None  # how many each token lists. A tile then has the rows of one token

    def length(self, number: Int32) -> Int32:
        """Before the append."""
        capacity = self.limits.capacity
        return clamp(load_or(capacity, self.lengths, number), 0, capacity)

    def measure(self, number: Int32, last_starts: Pair) -> tuple[RequestRow, Pair]:
        """A request without its splits, and where this round's last request starts."""
        requests, zero, (last_token, last_key) = self.requests, Int32(0), last_starts
        if requests.packed:
            start, tokens, last_token = self._span(
                self.cu_seqlens_q, requests.seq, number, last_token
            )
            appended = select(self.appended != 0, tokens, 0)
        else:
            start = smaller(number, requests.count) * requests.seq
            tokens = select(number < requests.count, requests.seq, 0)
            appended = self.appended
        capacity = self.limits.capacity
        if self.cu_seqlens_k is None:
            first_key, old = zero, self.length(smaller(number, requests.count - 1))
        else:
            first_key, old, last_key = self._span(self.cu_seqlens_k, capacity, number, last_key)
        keys = old + smaller(appended, capacity - old)
        reached = keys - larger(larger(keys - tokens, 0) - self.window_left, 0)
        if self.chosen_keys is not None:
            reached = self.chosen_keys
        sizes = (tokens, old, keys, ceil_div(reached, self.tile_keys))
        request = RequestRow(start, zero, zero, zero, *sizes, first_key, zero, zero, zero)
        return request, (last_token, last_key)

    def tiles(self, request: RequestRow) -> Int32:
        """Those of the split-KV kernel."""
        tiles = ceil_div(request.tokens * self._group, split_kv.ROWS) * self.kv_heads
        if self.chosen_keys is not None:
            tiles = request.tokens * ceil_div(self._group, split_kv.ROWS) * self.kv_heads
        return select(request.tiles == 0, tiles, 0)

    def prefill_tiles(self, request: RequestRow) -> Int32:
        """As `Sequences.tiles_in`."""
        fragments = ceil_div(request.tokens, FRAGMENT_ROWS) * self._group
        return ceil_div(fragments * FRAGMENT_ROWS, self.routing.tile_rows)

    def is_prefill(self, request: RequestRow) -> Any:
        return split_kv.is_prefill(request.tokens, self._group)

    def splits(self, request: RequestRow, total_steps: Int32) -> Int32:
        """Its share of the resident blocks, rounded down: the split requests fit in one wave."""
        limits = self.limits
        share = Uint64(request.steps) * Uint64(limits.resident_blocks)
        share = share // Uint64(larger(total_steps, 1))
        is_split = (total_steps < _MAX_STEPS) & (request.tokens > 0)
        balanced = select(is_split, Int32(share), 1)
        balanced = smaller(balanced, divide(request.steps, split_kv.MIN_STEPS)[0])
        alone = divide(request.steps, split_kv.DETERMINISTIC_MIN_STEPS)[0]
        alone = select(request.tokens <= split_kv.DETERMINISTIC_MAX_TOKENS, alone, 1)
        own = clamp(select(limits.deterministic != 0, alone, balanced), 1, limits.max_splits)
        return select(request.tiles == 0, own, request.splits)

    def prefill_splits(self, prefills: PrefillTotals) -> Int32:
        """The number with which the last wave ends soonest, if the tiles are all alike."""
        routing, most_tiles = self.routing, split_kv.PREFILL_MAX_WAVES * self.routing.blocks
        tiles = clamp(prefills.tiles, 1, most_tiles)
        keys = smaller(divide(prefills.steps, tiles)[0], _LONGEST_STEPS) * self.tile_keys
        merge = divide(split_kv.PREFILL_MERGE_COST * routing.tile_cost * tiles, routing.blocks)[0]
        best, least = Int32(1), ceil_div(tiles, routing.blocks) * (keys + routing.tile_cost)
        for splits in range(2, split_kv.PREFILL_MAX_SPLITS + 1):
            waves = ceil_div(splits * tiles, routing.blocks)
            time = waves * (divide(keys, splits)[0] + routing.tile_cost) + merge
            wins = (splits <= routing.max_splits) & (splits * tiles <= most_tiles) & (time < least)
            best, least = select(wins, Int32(splits), best), select(wins, time, least)
        return best

    def read(self, number: Int32) -> RequestRow:
        # Threads past the end read the last row, which has no tokens whatever is written to it.
        return self.requests.read(smaller(number, self.requests.count))

    @property
    def _group(self) -> Int32:
        return divide(self.heads, self.kv_heads)[0]

    def _span(
        self, boundaries: cute.Tensor, rows: Int32, number: Int32, last_start: Int32
    ) -> tuple[Int32, Int32, Int32]:
        """A packed sequence's start and length, and the start of this round's last one."""
        start, end = (
            clamp(boundaries[smaller(number + ahead, self.requests.count)], 0, rows)
            for ahead in range(2)
        )
        before, last_start = scan.exclusive(start, last_start, larger)
        start = larger(start, before)
        return start, larger(end - start, 0), last_start


def launch(planner: SplitPlanner, overlaps_launches: bool, stream: Any) -> None:
    _plan_kernel(planner, overlaps_launches).launch(
        grid=1, block=scan.THREADS, smem=scan.SHARED_BYTES, min_blocks_per_mp=1, stream=stream
    )


@cute.kernel
def _plan_kernel(planner: SplitPlanner, overlaps_launches: Constexpr[bool]) -> None:
    follow_previous_kernel(overlaps_launches)
    plan(planner)


@cute.jit
def plan(planner: SplitPlanner) -> None:
    """A whole block of `scan.THREADS` calls this."""
    store_if(thread_index() == 0, planner.requests.table + SequenceTable.COUNTER, [Int32(0)] * 2)
    rows = planner.requests.count + 1
    last_starts = (Int32(0), Int32(0))
    total_steps = Int32(0)
    for first in cutlass.range(0, rows, scan.THREADS, unroll=1):
        number = first + thread_index()
        last_starts, total_steps = _measure(planner, number, last_starts, total_steps)
    if planner.routing.tile_rows != 0:
        total_steps = _route_all(planner, rows)
    items = Int32(0)
    partials = Int32(0)
    for first in cutlass.range(0, rows, scan.THREADS, unroll=1):
        items, partials = _split(planner, first + thread_index(), total_steps, items, partials)


def _measure(
    planner: SplitPlanner, number: Int32, last_starts: Pair, total_steps: Int32
) -> tuple[Pair, Int32]:
    request, last_starts = planner.measure(number, last_starts)
    planner.requests.write(number, request)
    return last_starts, _add_cost(total_steps, planner.tiles(request), request)


@cute.jit
def _route_all(planner: SplitPlanner, rows: Int32) -> Int32:
    """Give the forward kernel its requests, and return the steps of the others."""
    prefills = PrefillTotals(Int32(0), Int32(0), Int32(0))
    for first in cutlass.range(0, rows, scan.THREADS, unroll=1):
        prefills = _add_prefill(planner, first + thread_index(), prefills)
    totals = (Int32(0), Int32(0), Int32(0))
    for first in cutlass.range(0, rows, scan.THREADS, unroll=1):
        totals = _route(planner, first + thread_index(), prefills, totals)
    return totals[2]


def _add_prefill(planner: SplitPlanner, number: Int32, totals: PrefillTotals) -> PrefillTotals:
    request = planner.read(number)
    request = request._replace(tokens=select(planner.is_prefill(request), request.tokens, 0))
    tiles = planner.prefill_tiles(request) * planner.kv_heads
    return PrefillTotals(
        scan.exclusive(request.tokens, totals.tokens, operator.add)[1],
        scan.exclusive(tiles, totals.tiles, operator.add)[1],
        _add_cost(totals.steps, tiles, request),
    )


def _route(
    planner: SplitPlanner, number: Int32, prefills: PrefillTotals, totals: tuple[Int32, ...]
) -> tuple[Int32, ...]:
    """A short request beside the prefills reads its keys while they compute."""
    tiles, joined, steps = totals
    request, routing = planner.read(number), planner.routing
    longest = divide(prefills.steps, 100)[0] * routing.join_share
    joins = (routing.join_share != 0) & (request.steps <= divide(longest, routing.blocks)[0])
    is_prefill = planner.is_prefill(request)
    is_routed = (prefills.tokens >= routing.min_tokens) & (is_prefill | joins)
    splits = select(is_prefill, clamp(request.steps, 1, planner.prefill_splits(prefills)), 1)
    own_tiles = select(is_routed, planner.prefill_tiles(request) * splits, 0)
    first_tile, tiles = scan.exclusive(select(is_prefill, own_tiles, 0), tiles, operator.add)
    first_joined, joined = scan.exclusive(
        select(is_prefill, Int32(0), own_tiles), joined, operator.add
    )
    request = request._replace(
        first_tile=first_tile, first_joined_tile=first_joined, tiles=own_tiles, splits=splits
    )
    planner.requests.write(number, request)
    return tiles, joined, _add_cost(steps, planner.tiles(request), request)


def _split(
    planner: SplitPlanner, number: Int32, total_steps: Int32, items: Int32, partials: Int32
) -> Pair:
    request = planner.read(number)
    splits = planner.splits(request, total_steps)
    own_partials = select(splits > 1, request.tokens * planner.heads * splits, 0)
    first_item, items = scan.exclusive(planner.tiles(request) * splits, items, operator.add)
    first_partial, partials = scan.exclusive(own_partials, partials, operator.add)
    planned = request._replace(first_item=first_item, first_partial=first_partial, splits=splits)
    planner.requests.write(number, planned)
    return items, partials


def _add_cost(total_steps: Int32, tiles: Int32, request: RequestRow) -> Int32:
    """The whole block calls this."""
    steps = Int64(tiles) * Int64(request.steps)
    cost = Int32(select(steps < _MAX_STEPS, steps, _MAX_STEPS))
    return scan.exclusive(cost, total_steps, _add_steps)[1]


def _add_steps(a: Int32, b: Int32) -> Int32:
    return smaller(a + b, _MAX_STEPS)
