"""A block takes one query tile of one KV head over one split of the keys.

All four warps copy. Only those that have rows compute: in decoding, often just the first.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from fa_core.device import mma, strip
from fa_core.device.forward_pass import Rows
from fa_core.device.mask import Interval, Mask, warp_hull, warp_intersection
from fa_core.device.memory import address_of, registers, store_if
from fa_core.device.scalar import ceil_div, divide, lane_index, larger, select, smaller, warp_index
from fa_core.device.sequences import Span
from fa_core.device.serving.call import Cache, Request, Requests, Results, follow_previous_kernel
from fa_core.device.serving.feed import THREADS, Feed
from fa_core.device.softmax import OnlineSoftmax, Score
from fa_core.device.strip import STRIP_ROWS
from fa_core.device.tile import Tile, Transposed
from fa_core.kernels.serving import ServingVariant
from fa_core.kernels.splitting import ROWS


class Item(NamedTuple):
    number: Int32  # of the request
    request: Request
    queries: Span
    kv_head: Int32
    split: Int32
    first_row: Int32  # of this warp's strip
    keys: Interval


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
        reached = warp_hull(self.mask.keys_of_run(tokens, ROWS, queries, request.keys))
        steps = ceil_div(larger(reached.hi - reached.lo, 0), tile_keys)
        each = ceil_div(steps, request.splits) * tile_keys
        lo = smaller(reached.lo, reached.hi) + split * each
        keys = Interval(lo, smaller(lo + each, reached.hi))
        first_row = first + STRIP_ROWS * warp_index()
        return Item(number, request, queries, kv_head, split, first_row, keys)

    def has_rows(self, item: Item) -> Boolean:
        return item.first_row < item.request.tokens * self.group

    def place(self, item: Item, half: int) -> Place:
        row, rows = item.first_row + strip.own_row(half), item.request.tokens * self.group
        token, member = divide(smaller(row, rows - 1), self.group)
        return Place(token, item.kv_head * self.group + member, row < rows)

    def row_of(self, tensor: cute.Tensor, item: Item, place: Place) -> Int64:
        return address_of(tensor, item.queries.batch, item.queries.start + place.token, place.head)

    def rows(self, item: Item) -> Rows:
        places = [self.place(item, half) for half in range(2)]
        seen = [self.mask.keys_of(p.token, item.queries, item.request.keys) for p in places]
        softmax = OnlineSoftmax.start(self.score)
        if self.sinks is not None:
            for half, place in enumerate(places):
                sink = select(item.split == 0, self.sinks[place.head], -Float32.inf)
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
        strip.scale_rows(output, factors)
        if item.request.splits == 1:
            self._store_result(item, output, lses)
        else:
            self._store_partial(item, output, lses)

    def _store_result(self, item: Item, output: cute.Tensor, lses: list[Float32]) -> None:
        places, span, out = [self.place(item, h) for h in range(2)], item.queries, self.results.out
        targets = [(self.row_of(out, item, place), place.exists) for place in places]
        strip.scatter_rows(output, out.element_type, targets.__getitem__)
        for place, lse in zip(places, lses, strict=True):
            address = address_of(self.results.lse, span.batch, place.head, span.start + place.token)
            store_if(place.exists & ((lane_index() & 3) == 0), address, [lse])

    def _store_partial(self, item: Item, output: cute.Tensor, lses: list[Float32]) -> None:
        for half, lse in enumerate(lses):
            token, head, exists = self.place(item, half)
            row = self.results.partial(item.request, token, head, item.split)
            own = row + Int64(4 * strip.own_column())
            for i in strip.row_elements(output, half)[::2]:
                store_if(exists, own + 4 * strip.column(i), [output[i], output[i + 1]])
            store_if(exists & ((lane_index() & 3) == 0), row + self.results.layout.lse, [lse])


def launch(variant: ServingVariant, attention: Attention, blocks: Int32, stream: Any) -> None:
    attention_on_cache(variant, attention).launch(
        grid=blocks,
        block=THREADS,
        smem=variant.memory.size,
        min_blocks_per_mp=2,
        preferred_smem_carveout=100,  # or the DSL would ask a driver for it while compiling
        use_pdl=variant.overlaps_launches,
        stream=stream,
    )


@cute.kernel
def attention_on_cache(variant: Constexpr[ServingVariant], attention: Attention) -> None:
    follow_previous_kernel(variant.overlaps_launches)
    items = attention.requests.read(attention.requests.count).first_item
    # Only a deterministic call can have more items than blocks.
    for number in cutlass.range(cute.arch.block_idx()[0], items, cute.arch.grid_dim()[0], unroll=1):
        _attend(variant, attention, attention.describe(number, variant.keys))
        cute.arch.sync_threads()  # before the next item refills the buffers


@cute.jit
def _attend(variant: Constexpr[ServingVariant], attention: Attention, item: Item) -> None:
    feed = Feed.open(variant, attention.cache, item.number, item.kv_head, item.keys)
    rows, queries = attention.rows(item), _queries(attention, item)
    output = strip.accumulator(variant.features.head_dim_v, 0.0)
    steps = ceil_div(larger(item.keys.hi - item.keys.lo, 0), variant.keys)
    for step in cutlass.range(steps, unroll=1):
        k, v = feed.take(step)
        if attention.has_rows(item):
            _step(variant, rows, queries, k, v, item.keys.lo + step * variant.keys, output)
    if attention.has_rows(item):
        attention.store(item, rows, output)


def _queries(attention: Attention, item: Item) -> cute.Tensor:
    starts = [attention.row_of(attention.q, item, attention.place(item, h)) for h in range(2)]
    return strip.gather_rows(attention.q, starts.__getitem__)


def _step(
    variant: ServingVariant,
    rows: Rows,
    queries: cute.Tensor,
    k: Tile,
    v: Tile,
    first_key: Int32,
    output: cute.Tensor,
) -> None:
    scores, weights = strip.accumulator(variant.keys), registers(variant.keys // 2, k.dtype)
    mma.multiply([scores], [queries], k, variant.features.head_dim)
    rows.weigh(scores, first_key)
    rows.softmax.rescale(output)
    strip.narrow(scores, weights)
    mma.multiply([output], [weights], Transposed(v), variant.keys, accumulate=True)
