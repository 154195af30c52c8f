"""A block takes one query tile of one KV head over one split of the keys.

All four warps copy. Each computes its own fragment of rows, or its share of the only fragment's keys.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from ..attention.forward_pass import Rows
from ..attention.mask import Interval, Mask, warp_intersection
from ..attention.softmax import OnlineSoftmax, Score, sum_across_quad
from ..primitives import fragment, mma
from ..primitives.fragment import FRAGMENT_ROWS
from ..primitives.memory import address_of, registers, store_if
from ..primitives.scalar import ceil_div, divide, lane_index, larger, select, smaller, warp_index
from ..primitives.sequences import Span
from ..primitives.tile import Tile, Transposed
from . import shares
from .call import Cache, Request, Requests, Results, follow_previous_kernel
from .feed import THREADS, Feed
from .plan import ServingVariant
from .splitting import ROWS
from .warm import LINE_BYTES, Warmer, prefetch

_SHORT_CALL_BYTES = 64 << 20  # of keys and values


class Item(NamedTuple):
    number: Int32  # of the request
    request: Request
    queries: Span
    kv_head: Int32
    split: Int32
    first_row: Int32  # of this warp's fragment
    keys: Interval
    is_one_fragment: Boolean


class Place(NamedTuple):
    """One of a thread's two rows. Past the last row it is that row again, and is not stored."""

    token: Int32
    head: Int32
    exists: Boolean


@dataclass(frozen=True)
class Attention:
    q: cute.Tensor
    sinks: Any
    cache: Cache
    requests: Requests
    results: Results
    mask: Mask
    score: Score
    modifiers: Any
    group: Int32

    def describe(self, item: Int32, tile_keys: int) -> Item:
        number = self.requests.holding_item(item)
        request = self.requests.read(number)
        queries = self.requests.queries(number, request)
        rest, kv_head = divide(item - request.first_item, self.cache.k.shape[2])
        rank, split = divide(rest, request.splits)
        # The last rows see most keys, so they go first.
        first = (ceil_div(request.tokens * self.group, ROWS) - 1 - rank) * ROWS
        tokens = Interval(divide(first, self.group)[0], ceil_div(first + ROWS, self.group))
        reached = self.mask.hull_of_run(tokens, ROWS, queries, request.keys)
        steps = ceil_div(larger(reached.hi - reached.lo, 0), tile_keys)
        each = ceil_div(steps, request.splits) * tile_keys
        lo = smaller(reached.lo, reached.hi) + split * each
        keys = Interval(lo, smaller(lo + each, reached.hi))
        is_one_fragment = request.tokens * self.group - first <= FRAGMENT_ROWS
        first_row = select(is_one_fragment, first, first + FRAGMENT_ROWS * warp_index())
        return Item(number, request, queries, kv_head, split, first_row, keys, is_one_fragment)

    def owns_rows(self, item: Item) -> Boolean:
        has_rows = item.first_row < item.request.tokens * self.group
        return select(item.is_one_fragment, warp_index() == 0, has_rows)

    def place(self, item: Item, half: int) -> Place:
        row, rows = item.first_row + fragment.own_row(half), item.request.tokens * self.group
        token, member = divide(smaller(row, rows - 1), self.group)
        return Place(token, item.kv_head * self.group + member, row < rows)

    def row_of(self, tensor: cute.Tensor, item: Item, place: Place) -> Int64:
        return address_of(tensor, item.queries.batch, item.queries.start + place.token, place.head)

    def rows(self, item: Item) -> Rows:
        places = [self.place(item, half) for half in range(2)]
        seen = [self.mask.keys_of(p.token, item.queries, item.request.keys) for p in places]
        softmax = OnlineSoftmax.start(self.score)
        if self.sinks is not None:
            counts_sink = (item.split == 0) & self.owns_rows(item)
            for half, place in enumerate(places):
                sink = select(counts_sink, self.sinks[place.head], -Float32.inf)
                own = OnlineSoftmax.start(self.score, sink)
                softmax.shift[half], softmax.total[half] = own.shift[half], own.total[half]
        rows = Rows(item.first_row, item.kv_head, seen, warp_intersection(seen), softmax)
        keys = Span(item.number, Int32(0), item.request.keys)
        return rows.modified(
            self.modifiers, item.queries, keys, [(p.head, p.token) for p in places]
        )

    @cute.jit
    def store(self, item: Item, rows: Rows, output: cute.Tensor) -> None:
        factors, lses = rows.softmax.finish()
        fragment.scale_rows(output, factors)
        if item.request.splits == 1:
            self._store_result(item, output, lses)
        else:
            self._store_partial(item, output, rows.softmax)

    def _store_result(self, item: Item, output: cute.Tensor, lses: list[Float32]) -> None:
        places, span, out = [self.place(item, h) for h in range(2)], item.queries, self.results.out
        targets = [(self.row_of(out, item, place), place.exists) for place in places]
        fragment.scatter_rows(output, out.element_type, targets.__getitem__)
        for place, lse in zip(places, lses, strict=True):
            address = address_of(self.results.lse, span.batch, place.head, span.start + place.token)
            store_if(place.exists & ((lane_index() & 3) == 0), address, [lse])

    def _store_partial(self, item: Item, output: cute.Tensor, softmax: OnlineSoftmax) -> None:
        for half in range(2):
            token, head, exists = self.place(item, half)
            row = self.results.partial(item.request, token, head, item.split)
            own = row + Int64(4 * fragment.own_column())
            for i in fragment.row_elements(output, half)[::2]:
                store_if(exists, own + 4 * fragment.column(i), [output[i], output[i + 1]])
            sums = [softmax.shift[half], sum_across_quad(softmax.total[half])]
            store_if(exists & ((lane_index() & 3) == 0), row + self.results.layout.sums, sums)


def launch(
    variant: ServingVariant, attention: Attention, warmer: Warmer, blocks: Int32, stream: Any
) -> None:
    attention_on_cache(variant, attention, warmer).launch(
        grid=blocks,
        block=THREADS,
        smem=variant.memory.size,
        min_blocks_per_mp=2,
        preferred_smem_carveout=100,  # or the DSL would ask a driver for it while compiling
        use_pdl=variant.overlaps_launches,
        stream=stream,
    )


@cute.kernel
def attention_on_cache(
    variant: Constexpr[ServingVariant], attention: Attention, warmer: Warmer
) -> None:
    if cutlass.const_expr(variant.overlaps_launches):
        warmer.warm(cute.arch.block_idx()[0])
    follow_previous_kernel(variant.overlaps_launches)
    items = attention.requests.read(attention.requests.count).first_item
    first, end = attention.results.items_of_round(attention.requests, items)
    first += cute.arch.block_idx()[0]
    # Only a deterministic call can have more items than blocks.
    for number in cutlass.range(first, end, cute.arch.grid_dim()[0], unroll=1):
        _attend(variant, attention, attention.describe(number, variant.keys), items)
        cute.arch.sync_threads()  # before the next item refills the buffers


@cute.jit
def _attend(
    variant: Constexpr[ServingVariant], attention: Attention, item: Item, items: Int32
) -> None:
    _prefetch_queries(attention, item)
    evicts_first = _is_short_and_read_once(attention, item, items)
    feed = Feed.open(variant, attention.cache, item.number, item.kv_head, item.keys, evicts_first)
    rows, queries = attention.rows(item), _queries(attention, item)
    output = fragment.accumulator(variant.features.head_dim_v, 0.0)
    steps = ceil_div(larger(item.keys.hi - item.keys.lo, 0), variant.keys)
    if item.is_one_fragment:
        own = shares.KEYS * warp_index()
        for step in cutlass.range(steps, unroll=1):
            k, v = feed.take(step)
            if own < variant.keys:
                first_key = item.keys.lo + step * variant.keys + own
                _step(
                    rows, queries, k.view(row=own), v.view(row=own), first_key, shares.KEYS, output
                )
        shares.gather(rows.softmax, output, variant.keys // shares.KEYS)
    else:
        for step in cutlass.range(steps, unroll=1):
            k, v = feed.take(step)
            if attention.owns_rows(item):
                _step(rows, queries, k, v, item.keys.lo + step * variant.keys, variant.keys, output)
    if attention.owns_rows(item):
        attention.store(item, rows, output)


def _is_short_and_read_once(attention: Attention, item: Item, items: Int32) -> Boolean:
    """Then its keys should leave L2 first. A long call gains nothing by that."""
    key_bytes = 2 * (attention.cache.k.shape[3] + attention.cache.v.shape[3])
    keys = Int64(item.keys.hi - item.keys.lo) * Int64(items)
    is_only_tile = item.request.tokens * attention.group <= ROWS
    return is_only_tile & (keys <= _SHORT_CALL_BYTES // key_bytes)


def _prefetch_queries(attention: Attention, item: Item) -> None:
    """So that they do not queue behind the first keys."""
    offset = smaller(LINE_BYTES * (lane_index() & 3), 2 * attention.q.shape[3] - 16)
    for half in range(2):
        prefetch(attention.row_of(attention.q, item, attention.place(item, half)) + Int64(offset))


def _queries(attention: Attention, item: Item) -> cute.Tensor:
    starts = [attention.row_of(attention.q, item, attention.place(item, h)) for h in range(2)]
    return fragment.gather_rows(attention.q, starts.__getitem__)


def _step(
    rows: Rows,
    queries: cute.Tensor,
    k: Tile,
    v: Tile,
    first_key: Int32,
    keys: int,
    output: cute.Tensor,
) -> None:
    scores, weights = fragment.accumulator(keys), registers(keys // 2, k.dtype)
    mma.multiply([scores], [queries], k, 2 * cute.size(queries))
    rows.weigh(scores, first_key)
    rows.softmax.rescale(output)
    fragment.narrow(scores, weights)
    mma.multiply([output], [weights], Transposed(v), keys, accumulate=True)
