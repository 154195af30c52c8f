"""The two small kernels before one with a block mask: one lists tiles, the other orders them."""

import functools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from fa_core.backend.cells import CELL, EMPTY, FULL

from ..primitives import scan
from ..primitives.dependent_launch import follow_previous_kernel
from ..primitives.memory import load, pointer, shared_base, store, store_if
from ..primitives.scalar import (
    ceil_div,
    clamp,
    divide,
    lane_index,
    larger,
    log2,
    smaller,
    thread_index,
    warp_index,
)
from ..primitives.sequence_table import SequenceTable
from ..primitives.sequences import QUERIES
from .mask import Interval, IntervalMask, no_keys
from .tile_lists import ListEntry, ResidentTile, TileLists

_LISTING_WARPS = 4
_TILE_COST = 2  # of starting and ending one, in steps
_HEAD_START = 2.0  # a tile starts at least so many of its own lengths before the end


class Candidate(NamedTuple):
    """A streaming tile, as one resident tile would meet it."""

    head: Int32
    start: Int32
    reached: Any  # in the backward, the keys that its queries reach by the other masks


@dataclass(frozen=True)
class Lister:
    lists: TileLists
    intervals: IntervalMask
    workspace: Any  # in the backward, whose preprocess has run

    def hulls(self, tile: ResidentTile) -> list[Interval]:
        """Each band's keys: its own, or those that its queries reach by the other masks."""
        first, sequence = tile.number * self.lists.resident_rows, self._sequence(tile)
        bands = [
            Interval(first + CELL * n, first + CELL * (n + 1)) for n in range(self.lists.bands)
        ]
        if self.lists.side != QUERIES:
            return bands
        queries, keys = sequence.queries, sequence.keys.length
        hulls = [self.intervals.hull_of_run(rows, CELL, queries, keys) for rows in bands]
        pairs = zip(bands, hulls, strict=True)
        return [hull.where(rows.lo < queries.length, no_keys()) for rows, hull in pairs]

    def candidate(self, tile: ResidentTile, number: Int32) -> Candidate:
        head, start = self.lists.head_and_start(tile, number)
        if self.lists.side == QUERIES:
            return Candidate(head, start, None)
        first_tile = self._sequence(tile).first_tiles[QUERIES]
        own = divide(start, self.lists.streaming_rows)[0]
        return Candidate(head, start, self.workspace.keys_reached(first_tile + own))

    def flags(
        self, tile: ResidentTile, hulls: list[Interval], candidate: Candidate
    ) -> tuple[list[Boolean], list[list[Boolean]]]:
        """Of each band: whether it keeps any score, and in which cells the block mask hides any."""
        lists, (head, start, reached), kept, partial = self.lists, candidate, [], []
        for band, hull in enumerate(hulls):
            places = [lists.place(tile, head, start, band, n) for n in range(lists.cells_in_band)]
            if reached is None:
                meets = hull.meets(start, lists.streaming_rows)
            else:
                meets = reached.meets(hull.lo, CELL)
            kept.append(meets & _any([place != EMPTY for place in places]))
            partial.append([place != FULL for place in places])
        return kept, partial

    @cute.jit
    def turn(self, tile: ResidentTile, candidate: Candidate) -> Int32:
        """The value of a semaphore of dQ once the key tiles before this one have added."""
        first = divide(candidate.reached.lo, self.lists.resident_rows)[0]
        turn = tile.number
        while (turn > first) & (self._is_kept(tile, larger(turn - 1, 0), candidate) == 0):
            turn -= 1
        return turn

    def _is_kept(self, tile: ResidentTile, number: Int32, candidate: Candidate) -> Boolean:
        other = tile._replace(number=number)
        return _any(self.flags(other, self.hulls(other), candidate)[0])

    def _sequence(self, tile: ResidentTile) -> Any:
        return self.lists.sequences.numbered(tile.batch)


def launch(lister: Lister, multiprocessors: Int32, stream: Any, overlaps_launches: bool) -> None:
    """It also resets the scheduler, as `index_sequences` would."""
    _list_kernel(lister, overlaps_launches).launch(
        grid=ceil_div(lister.lists.layout.lists, _LISTING_WARPS),
        block=32 * _LISTING_WARPS,
        use_pdl=overlaps_launches,
        stream=stream,
    )
    _order_kernel(lister.lists, multiprocessors, overlaps_launches).launch(
        grid=1,
        block=scan.THREADS,
        smem=scan.SHARED_BYTES + 4 * scan.THREADS,
        min_blocks_per_mp=1,
        use_pdl=overlaps_launches,
        stream=stream,
    )


@cute.kernel
def _list_kernel(lister: Lister, overlaps_launches: Constexpr[bool]) -> None:
    """A warp writes one list, and a lane looks at one candidate."""
    follow_previous_kernel(overlaps_launches)
    lists, layout = lister.lists, lister.lists.layout
    number = cute.arch.block_idx()[0] * _LISTING_WARPS + warp_index()
    if number < layout.lists:
        tile = lists.numbered(number, layout.list_heads)
        hulls = lister.hulls(tile)
        length = Int32(0)
        for first in cutlass.range(0, layout.capacity, 32, unroll=1):
            length = _append(lister, tile, hulls, first + lane_index(), length)
        if cutlass.const_expr(lists.side == QUERIES):
            # A tile that sees nothing takes one step past the last key, where all reads as 0.
            past = ListEntry.of(layout.capacity, [], [])
            store_if((length == 0) & (lane_index() == 0), lists.slot(tile, length), [past.word])
            length = larger(length, 1)
        store_if(lane_index() == 0, lists.length(tile), [length])


@cute.jit
def _append(
    lister: Lister, tile: ResidentTile, hulls: list[Interval], number: Int32, length: Int32
) -> Int32:
    lists = lister.lists
    candidate = lister.candidate(tile, smaller(number, lists.layout.capacity - 1))
    kept, partial = lister.flags(tile, hulls, candidate)
    is_listed = _any(kept) & (number < lists.layout.capacity)
    listed = cute.arch.vote_ballot_sync(is_listed)
    slot = lists.slot(tile, length + Int32(cute.arch.popc(listed & ~(-1 << lane_index()))))
    store_if(is_listed, slot, [ListEntry.of(number, kept, partial).word])
    if cutlass.const_expr(lists.is_ordered):
        if is_listed:
            store(slot + 4, [lister.turn(tile, candidate)])
        cute.arch.sync_warp()
    return length + Int32(cute.arch.popc(listed))


@cute.kernel
def _order_kernel(
    lists: TileLists, multiprocessors: Int32, overlaps_launches: Constexpr[bool]
) -> None:
    follow_previous_kernel(overlaps_launches)
    store_if(thread_index() == 0, lists.sequences.table + SequenceTable.COUNTER, [Int32(0)])
    if cutlass.const_expr(lists.is_ordered):  # a key tile waits for those before it
        _keep_order(lists, lists.layout.all_tiles)
    else:
        _sort(lists, multiprocessors)


@cute.jit
def _keep_order(lists: TileLists, count: Int32) -> None:
    for number in cutlass.range(thread_index(), count, scan.THREADS, unroll=1):
        store(lists.order(number), [Int32(number)])


@cute.jit
def _sort(lists: TileLists, multiprocessors: Int32) -> None:
    """Tiles go out head by head, for L2's sake, but for those that would then end too late.

    It is a counting sort by the time to start, with a bucket for each thread.
    """
    count = lists.layout.all_tiles
    store(_bucket(thread_index()), [Int32(0)])
    total, longest = Float32(0), Int32(0)
    for number in cutlass.range(thread_index(), lists.layout.lists, scan.THREADS, unroll=1):
        cost = _cost(lists, number, lists.layout.list_heads)
        total, longest = total + Float32(cost), larger(longest, cost)
    total *= Float32(divide(count, lists.layout.lists)[0])
    shares = Int32(16 * total / Float32(multiprocessors))
    share = Float32(scan.exclusive(shares, Int32(0), operator.add)[1]) / 16
    longest = scan.exclusive(longest, Int32(0), larger)[1]
    duration = cute.arch.fmax(share, _HEAD_START * Float32(longest))

    # `_draw` moves tiles only within the last part, so those before it need no sorting.
    last_part = 2 * _HEAD_START * Float32(longest) * cute.arch.rcp_approx(duration)
    settled = clamp(Int32((1 - last_part) * Float32(count)), 0, count)
    _keep_order(lists, settled)

    each = ceil_div(count - settled, scan.THREADS)
    first = settled + thread_index() * each
    end = smaller(first + each, count)
    for number in cutlass.range(first, end, unroll=1):
        _draw(lists, number, longest, duration)
    cute.arch.sync_threads()
    (size,) = load(_bucket(thread_index()), Int32)
    store(_bucket(thread_index()), [scan.exclusive(size, settled, operator.add)[0]])
    cute.arch.sync_threads()
    for number in cutlass.range(first, end, unroll=1):
        store(lists.order(_draw(lists, number, longest, duration)), [Int32(number)])


def _cost(lists: TileLists, number: Int32, heads: Int32) -> Int32:
    return lists.steps(lists.numbered(number, heads)) + _TILE_COST


def _draw(lists: TileLists, number: Int32, longest: Int32, duration: Float32) -> Int32:
    """The next number in the tile's bucket.

    Tiles within a factor of 2 in length move ahead together, and keep the order of their heads.
    """
    cost = Float32(_cost(lists, number, lists.layout.heads))
    halvings = Int32(log2(Float32(longest)) - log2(cost))
    ahead = _HEAD_START * Float32(longest >> halvings) * cute.arch.rcp_approx(duration)
    in_turn = Float32(number) * cute.arch.rcp_approx(Float32(lists.layout.all_tiles))
    latest = cute.arch.fmax(in_turn * (1 - ahead), 0.5 * (in_turn + 1) - ahead)
    bucket = clamp(Int32(cute.arch.fmin(in_turn, latest) * scan.THREADS), 0, scan.THREADS - 1)
    counter = pointer(_bucket(bucket), Int32)
    return Int32(cute.arch.atomic_add(counter, Int32(1), sem="relaxed", scope="cta"))


def _bucket(number: Int32) -> Int32:
    return shared_base() + scan.SHARED_BYTES + 4 * number


def _any(conditions: list[Boolean]) -> Boolean:
    return functools.reduce(operator.or_, conditions)
