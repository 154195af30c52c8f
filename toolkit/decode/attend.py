"""A block takes one query tile of one KV head over one split of the keys.

All four warps load. Each computes its own fragment of rows, or some of the only fragment's keys.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from ..attention.forward_pass import QueryFragment
from ..attention.kv_cache import KvCache
from ..attention.mask import Interval, IntervalMask, warp_intersection
from ..attention.modifiers import Offset
from ..attention.scales import value_of
from ..attention.softmax import OnlineSoftmax, ScoreTransform
from ..primitives import fp8, fragment, mma
from ..primitives.dependent_launch import follow_previous_kernel
from ..primitives.fragment import FRAGMENT_ROWS
from ..primitives.memory import address_of, registers, store_if
from ..primitives.scalar import ceil_div, divide, lane_index, larger, select, smaller, warp_index
from ..primitives.sequences import Span
from ..primitives.tile import Tile, Transposed
from . import warp_split
from .call import DecodeOutputs, RequestRow, Requests
from .kv_loader import THREADS, CacheLoader
from .plan import KvCacheVariant
from .prefetch import LINE_BYTES, L2Prefetcher, prefetch
from .split_kv import ROWS
from .split_planner import SplitPlanner

_SHORT_CALL_BYTES = 64 << 20  # of keys and values


class ItemCoords(NamedTuple):
    number: Int32  # of the request
    request: RequestRow
    queries: Span
    kv_head: Int32
    split: Int32
    rank: Int32  # of the tile, among those of this KV head


class SplitWork(NamedTuple):
    number: Int32  # of the request
    request: RequestRow
    queries: Span
    kv_head: Int32
    split: Int32
    first_row: Int32  # of this warp's fragment
    keys: Interval
    is_one_fragment: Boolean


class RowCoords(NamedTuple):
    """One of a thread's two rows. Past the last row it is that row again, and is not stored."""

    token: Int32
    head: Int32
    exists: Boolean


@dataclass(frozen=True)
class DecodePass:
    q: cute.Tensor
    sinks: Any
    cache: KvCache
    requests: Requests
    outputs: DecodeOutputs
    mask: IntervalMask
    score: ScoreTransform
    modifiers: Any
    scales: Any
    group: Int32
    lists: Any  # `KeyLists`, which only the kernels of `wide/` follow

    def items_of_block(self) -> tuple[Int32, Int32, Int32]:
        """The first and the end, and how many the call has. A whole warp calls this."""
        items = self.requests.read(self.requests.count).first_item
        first, end = self.outputs.items_of_round(self.requests, items)
        return first + cute.arch.block_idx()[0], end, items

    def locate(self, item_number: Int32, by_head: bool = False) -> ItemCoords:
        """KV heads are innermost, unless the tiles go out `by_head` to share their keys in L2."""
        number = self.requests.holding_item(item_number)
        request = self.requests.read(number)
        queries = self.requests.queries(number, request)
        within = item_number - request.first_item
        rest, kv_head = divide(within, self.cache.k.shape[2])
        if by_head:
            kv_head, rest = divide(
                within, ceil_div(request.tokens * self.group, ROWS) * request.splits
            )
        rank, split = divide(rest, request.splits)
        return ItemCoords(number, request, queries, kv_head, split, rank)

    def describe(self, item_number: Int32, tile_keys: int) -> SplitWork:
        work = self.describe_tile(item_number, tile_keys)
        first = work.first_row
        is_one_fragment = work.request.tokens * self.group - first <= FRAGMENT_ROWS
        first_row = select(is_one_fragment, first, first + FRAGMENT_ROWS * warp_index())
        return work._replace(first_row=first_row, is_one_fragment=is_one_fragment)

    def describe_tile(self, item_number: Int32, tile_keys: int, by_head: bool = False) -> SplitWork:
        """As for the warp that has the first fragment to itself."""
        number, request, queries, kv_head, split, rank = self.locate(item_number, by_head)
        # The last rows see most keys, so they go first.
        first = (ceil_div(request.tokens * self.group, ROWS) - 1 - rank) * ROWS
        tokens = Interval(divide(first, self.group)[0], ceil_div(first + ROWS, self.group))
        reached = self.mask.hull_of_run(tokens, ROWS, queries, request.keys)
        steps = ceil_div(larger(reached.hi - reached.lo, 0), tile_keys)
        each = ceil_div(steps, request.splits) * tile_keys
        lo = smaller(reached.lo, reached.hi) + split * each
        keys = Interval(lo, smaller(lo + each, reached.hi))
        return SplitWork(number, request, queries, kv_head, split, first, keys, Boolean(False))

    def owns_rows(self, work: SplitWork) -> Boolean:
        has_rows = work.first_row < work.request.tokens * self.group
        return select(work.is_one_fragment, warp_index() == 0, has_rows)

    def place(self, work: SplitWork, half: int) -> RowCoords:
        return self.place_of_row(work, fragment.own_row(half))

    def place_of_row(self, work: SplitWork, within_fragment: Int32) -> RowCoords:
        row, rows = work.first_row + within_fragment, work.request.tokens * self.group
        token, member = divide(smaller(row, rows - 1), self.group)
        return RowCoords(token, work.kv_head * self.group + member, row < rows)

    def row_of(self, tensor: cute.Tensor, work: SplitWork, place: RowCoords) -> Int64:
        return address_of(tensor, work.queries.batch, work.queries.start + place.token, place.head)

    def rows(self, work: SplitWork) -> QueryFragment:
        places = [self.place(work, half) for half in range(2)]
        seen = [self.mask.keys_of(p.token, work.queries, work.request.keys) for p in places]
        softmax = OnlineSoftmax.start(self.score)
        if self.sinks is not None:
            counts_sink = (work.split == 0) & self.owns_rows(work)
            for half, place in enumerate(places):
                sink = select(counts_sink, self.sinks[place.head], -Float32.inf)
                own = OnlineSoftmax.start(self.score, sink)
                softmax.row_max[half], softmax.row_sum[half] = own.row_max[half], own.row_sum[half]
        rows = QueryFragment(work.first_row, work.kv_head, seen, warp_intersection(seen), softmax)
        keys = self.requests.keys(work.number, work.request)
        return rows.modified(
            self.modifiers, work.queries, keys, [(p.head, Offset(p.token)) for p in places]
        )

    @cute.jit
    def store(self, work: SplitWork, rows: QueryFragment, output: cute.Tensor) -> None:
        factors, lses = rows.softmax.finish()
        if cutlass.const_expr(self.scales is not None):
            fp8.restore_columns(output)
            scale = value_of(self.scales.v, work.number, work.kv_head)
            factors = [factors[0] * scale, factors[1] * scale]
        fragment.scale_rows(output, factors)
        if work.request.splits == 1:
            self._store_result(work, output, lses)
        else:
            self._store_partial(work, output, rows.softmax)

    def _store_result(self, work: SplitWork, output: cute.Tensor, lses: list[Float32]) -> None:
        places, out = [self.place(work, half) for half in range(2)], self.outputs.out
        targets = [(self.row_of(out, work, place), place.exists) for place in places]
        fragment.scatter_rows(output, out.element_type, targets.__getitem__)
        self.store_lse(work, places, lses)

    def store_lse(self, work: SplitWork, places: list[RowCoords], lses: list[Float32]) -> None:
        span = work.queries
        for place, lse in zip(places, lses, strict=True):
            address = address_of(self.outputs.lse, span.batch, place.head, span.start + place.token)
            store_if(place.exists & ((lane_index() & 3) == 0), address, [lse])

    def _store_partial(self, work: SplitWork, output: cute.Tensor, softmax: OnlineSoftmax) -> None:
        for half in range(2):
            token, head, exists = self.place(work, half)
            row = self.outputs.partial(work.request, token, head, work.split)
            self.outputs.store_partial(row, exists, half, output, softmax)


def launch(
    variant: KvCacheVariant, attention: DecodePass, planner: SplitPlanner, stream: Any
) -> None:
    attention_on_cache(variant, attention, L2Prefetcher.of(attention.cache, planner)).launch(
        grid=planner.limits.blocks,
        block=THREADS,
        smem=variant.memory.size,
        min_blocks_per_mp=2,
        preferred_smem_carveout=100,  # or the DSL would ask a driver for it while compiling
        use_pdl=variant.overlaps_launches,
        stream=stream,
    )


@cute.kernel
def attention_on_cache(
    variant: Constexpr[KvCacheVariant], attention: DecodePass, prefetcher: L2Prefetcher
) -> None:
    if cutlass.const_expr(variant.overlaps_launches and not variant.features.packed_keys):
        prefetcher.prefetch_first_keys(cute.arch.block_idx()[0])
    follow_previous_kernel(variant.overlaps_launches)
    first, end, items = attention.items_of_block()
    # Only a call that is deterministic or has prefills can have more items than blocks.
    for number in cutlass.range(first, end, cute.arch.grid_dim()[0], unroll=1):
        _attend(variant, attention, attention.describe(number, variant.keys), items)
        cute.arch.sync_threads()  # before the next item refills the buffers


@cute.jit
def _attend(
    variant: Constexpr[KvCacheVariant], attention: DecodePass, work: SplitWork, items: Int32
) -> None:
    _prefetch_queries(attention, work)
    evicts_first = _is_short_and_read_once(attention, work, items)
    keys = attention.requests.keys(work.number, work.request)
    loader = CacheLoader.open(variant, attention.cache, keys, work.kv_head, work.keys, evicts_first)
    own = WarpAttention.start(variant, attention, work)
    steps = ceil_div(larger(work.keys.hi - work.keys.lo, 0), variant.keys)
    if work.is_one_fragment:
        each = warp_split.keys_of_warp(variant.keys)
        first = each * warp_index()
        for step in cutlass.range(steps, unroll=1):
            k, v = loader.take(step)
            if first < variant.keys:
                own.add(k, v, work.keys.lo + step * variant.keys, first, each)
        warp_split.gather(own.rows.softmax, own.output, variant.keys // each)
    else:
        # Widening FP8 takes registers from the scores.
        at_once = variant.keys // (1 + 3 * variant.features.fp8_kv)
        for step in cutlass.range(steps, unroll=1):
            k, v = loader.take(step)
            if attention.owns_rows(work):
                for part in cutlass.range(0, variant.keys, at_once, unroll=1):
                    own.add(k, v, work.keys.lo + step * variant.keys, part, at_once)
    if attention.owns_rows(work):
        attention.store(work, own.rows, own.output)


def _is_short_and_read_once(attention: DecodePass, work: SplitWork, items: Int32) -> Boolean:
    """Then its keys should leave L2 first. A long call gains nothing by that."""
    key_bytes = 2 * (attention.cache.k.shape[3] + attention.cache.v.shape[3])
    keys = Int64(work.keys.hi - work.keys.lo) * Int64(items)
    is_only_tile = work.request.tokens * attention.group <= ROWS
    return is_only_tile & (keys <= _SHORT_CALL_BYTES // key_bytes)


def _prefetch_queries(attention: DecodePass, work: SplitWork) -> None:
    """So that they do not queue behind the first keys."""
    offset = smaller(LINE_BYTES * (lane_index() & 3), 2 * attention.q.shape[3] - 16)
    for half in range(2):
        prefetch(attention.row_of(attention.q, work, attention.place(work, half)) + Int64(offset))


@dataclass(frozen=True)
class WarpAttention:
    """What a warp holds of its fragment of rows."""

    rows: QueryFragment
    queries: cute.Tensor
    output: cute.Tensor
    factor: Any  # the scales of FP8 queries and keys

    @staticmethod
    def start(variant: KvCacheVariant, attention: DecodePass, work: SplitWork) -> "WarpAttention":
        features, q, factor = variant.features, attention.q, None
        rows = attention.rows(work)
        starts = [attention.row_of(q, work, attention.place(work, half)) for half in range(2)]
        if features.fp8_kv:
            form = (features.head_dim, q.element_type, features.fp8_q, variant.native_fp8)
            queries = fp8.gather_rows(starts.__getitem__, *form)
            factor = attention.scales.of_scores(work.number, work.kv_head)
        else:
            queries = fragment.gather_rows(q, starts.__getitem__)
        return WarpAttention(rows, queries, fragment.accumulator(features.head_dim_v, 0.0), factor)

    def add(self, k: Tile, v: Tile, tile_start: Int32, first: Int32, keys: int) -> None:
        """Attend to some keys of a tile, from its row `first` on."""
        scores, probs = fragment.accumulator(keys), registers(keys // 2, k.dtype)
        mma.multiply([scores], [self.queries], k.view(row=first), 2 * cute.size(self.queries))
        if self.factor is not None:
            fragment.scale_rows(scores, [self.factor] * 2)
        self.rows.softmax_step(scores, tile_start + first)
        self.rows.softmax.rescale(self.output)
        fragment.narrow(scores, probs)
        mma.multiply([self.output], [probs], Transposed(v.view(row=first)), keys, accumulate=True)
