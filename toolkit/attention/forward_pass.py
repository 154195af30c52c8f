"""The forward, as far as it does not depend on how a kernel loads and multiplies.

A tile of queries is a run of fragments, each 16 tokens of one query head, numbered with the heads
of a KV group innermost. So one kernel packs any group.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutlass import Constexpr, Float32, Int32, cute

from ..primitives import fragment
from ..primitives.branches import keep_branch
from ..primitives.fragment import FRAGMENT_ROWS
from ..primitives.memory import address_of, load, store_if
from ..primitives.scalar import (
    Divisor,
    ceil_div,
    divide,
    lane_index,
    larger,
    select,
    smaller,
    thread_index,
)
from ..primitives.sequences import KEYS, QUERIES, Span
from .kv_sources import KeyRun
from .mask import Interval, IntervalMask, mask_by_row, warp_intersection
from .modifiers import Offset, ScoreIndex
from .scales import value_of
from .scheduler import TileScheduler
from .softmax import OnlineSoftmax, ScoreTransform


class ForwardWork(NamedTuple):
    steps: Int32  # key tiles, at least one
    first_key: Int32
    first_fragment: Int32
    kv_head: Int32
    queries: Span
    keys: Span
    split: Int32  # of the keys. Only split 0 counts the sink, so rows of padding have 1

    @staticmethod
    def stop() -> "ForwardWork":
        zero = Int32(0)
        return ForwardWork(Int32(-1), zero, zero, zero, Span.empty(), Span.empty(), zero)


@dataclass(frozen=True)
class QueryFragment:
    """One fragment of queries, from its first key to its result."""

    first: Int32
    head: Int32
    seen: list[Interval]  # by each of this thread's two rows
    common: Interval  # seen by the whole fragment, so needing no mask
    softmax: OnlineSoftmax
    modifiers: Any = None
    queries: Any = None  # this thread's two rows, as the modifiers know them
    keys: Any = None
    stash: Any = None  # where `seen` is, if in shared memory
    bits: Any = None  # of a block mask, for one step
    bias: Any = None  # one step's, if the kernel has staged it

    def cap_and_mask(self, scores: cute.Tensor, first_key: Int32) -> None:
        self.cap_and_modify(scores, first_key)
        self.mask(scores, first_key)

    def cap_and_modify(self, scores: cute.Tensor, first_key: Int32) -> None:
        self.softmax.score.cap(scores)
        if self.modifiers is not None:
            self.modifiers.add_to(scores, self.indices(scores, first_key), self.bias)

    def mask(self, scores: cute.Tensor, first_key: Int32) -> None:
        self._mask_intervals(scores, first_key)
        self.mask_bits(scores)

    def mask_bits(self, scores: cute.Tensor) -> None:
        if self.bits is not None:
            self.bits.hide_keys(scores)

    @cute.jit
    def _mask_intervals(self, scores: cute.Tensor, first_key: Int32) -> None:
        if not self.common.covers(first_key, 2 * cute.size(scores)):
            keep_branch()
            mask_by_row(scores, self.seen_keys(), first_key)

    def softmax_step(self, scores: cute.Tensor, first_key: Int32) -> None:
        self.cap_and_mask(scores, first_key)
        self.exponentiate(scores, self.softmax.update_row_max(scores), first_key)

    def exponentiate(self, scores: cute.Tensor, factor: Float32, first_key: Int32) -> None:
        self.softmax.exponentiate(scores, factor)
        self.drop(scores, first_key)

    def drop(self, probs: cute.Tensor, first_key: Int32) -> None:
        if self.modifiers is not None:
            self.modifiers.drop(probs, self.indices(probs, first_key))

    def modified(
        self, modifiers: Any, queries: Span, keys: Span, places: list[tuple[Int32, Offset]]
    ) -> "QueryFragment":
        """`places` holds the head and the row of each of this thread's two rows."""
        if modifiers is None:
            return self
        own = [modifiers.query(queries, keys.length, *place) for place in places]
        return replace(self, modifiers=modifiers, queries=own, keys=keys)

    def stashed(self, buffer: Int32) -> "QueryFragment":
        """Keep `seen`, which few steps need, out of registers. A quad takes 16 bytes."""
        stash = buffer + 16 * (thread_index() >> 2)
        cute.arch.sync_warp()
        store_if((lane_index() & 3) == 0, stash, [*self.seen[0], *self.seen[1]])
        cute.arch.sync_warp()
        return replace(self, seen=[], stash=buffer)

    def seen_keys(self) -> list[Interval]:
        if self.stash is None:
            return self.seen
        bounds = load(self.stash + 16 * (thread_index() >> 2), Int32, 4)
        return [Interval(*bounds[:2]), Interval(*bounds[2:])]

    def indices(self, scores: cute.Tensor, first_key: Int32) -> list[ScoreIndex]:
        first, elements = first_key + fragment.own_column(), range(cute.size(scores))
        return [
            ScoreIndex(self.queries[fragment.half(i)], Offset(first, fragment.column(i)), self.keys)
            for i in elements
        ]


@dataclass(frozen=True)
class ForwardPass:
    out: cute.Tensor
    lse: cute.Tensor
    sinks: Any
    scheduler: TileScheduler
    heads_in_tile: Divisor
    mask: IntervalMask
    score: ScoreTransform
    modifiers: Any
    scales: Any = None
    key_multiple: Constexpr[int] = 1  # at which a tile of keys must start
    descends: Constexpr[bool] = False  # a tile's steps go from its last keys to its first

    def describe(self, number: Int32) -> ForwardWork:
        """The tile with this number in the schedule. A whole warp calls this."""
        coords, tile_rows = self.scheduler.tile_coords(number), self.scheduler.sequences.tile_rows
        sequence, fragments = coords.sequence, tile_rows[QUERIES] // FRAGMENT_ROWS
        queries, keys = sequence.queries, sequence.keys._replace(length=sequence.visible_keys)
        first_fragment = (coords.tiles - 1 - coords.rank) * fragments  # the last rows see most keys
        rows = self._rows_of(first_fragment, fragments)
        reached = self.mask.hull_of_run(rows, tile_rows[QUERIES], queries, keys.length)
        # A tile that sees nothing takes one step past the last key, where all reads as 0.
        first_key = smaller(reached.lo, keys.length + (self.key_multiple - 1)) & -self.key_multiple
        steps = ceil_div(larger(reached.hi - first_key, 1), tile_rows[KEYS])
        if self.descends:
            first_key += (steps - 1) * tile_rows[KEYS]
        return ForwardWork(
            steps, first_key, first_fragment, coords.head, queries, keys, sequence.is_padding
        )

    @property
    def key_stride(self) -> int:
        """From one step's first key to the next one's."""
        return int(self.scheduler.sequences.tile_rows[KEYS]) * (-1 if self.descends else 1)

    def key_run(self, work: ForwardWork, step: Int32) -> KeyRun:
        first_key = work.first_key + step * self.key_stride
        return KeyRun(work.keys, work.kv_head, first_key)

    def at_step(
        self, work: ForwardWork, rows: QueryFragment, step: Int32
    ) -> tuple[QueryFragment, Int32]:
        """The fragment with the step's mask, and the step's first key."""
        return rows, self.key_run(work, step).first

    def steps_of_fragments(self, work: ForwardWork, first: Int32, count: int) -> Interval:
        """The steps that a run of the tile's fragments needs: at least one."""
        keys = self.scheduler.sequences.tile_rows[KEYS]
        rows = self._rows_of(work.first_fragment + first, count)
        reached = self._keys_reached(work, rows, count * FRAGMENT_ROWS)
        is_idle = reached.is_empty | (rows.lo >= work.queries.length)
        lo, hi = (bound - work.first_key for bound in reached)
        if self.descends:
            lo, hi = keys - hi, keys - lo
        needed = Interval(divide(lo, keys)[0], ceil_div(hi, keys))
        steps = Interval(Int32(0), Int32(1)).where(is_idle, needed)
        return Interval(*map(cute.arch.make_warp_uniform, steps))

    def place_of_fragment(self, work: ForwardWork, index: Int32) -> tuple[Int32, Int32]:
        """The first row and the query head of a fragment of the tile."""
        tokens, member = self.heads_in_tile.divide(work.first_fragment + index)
        return tokens * FRAGMENT_ROWS, work.kv_head * self.heads_in_tile.value + member

    def fragments_left(self, work: ForwardWork) -> Int32:
        """Of the sequence, from the tile's first on."""
        in_head = ceil_div(work.queries.length, FRAGMENT_ROWS)
        return in_head * self.heads_in_tile.value - work.first_fragment

    def rows(self, work: ForwardWork, index: Int32) -> QueryFragment:
        first, head = self.place_of_fragment(work, index)
        # Rows past the end are never stored. They borrow the last row's keys to avoid the mask.
        own = [
            smaller(first + fragment.own_row(half), work.queries.length - 1) for half in range(2)
        ]
        seen = [self.mask.keys_of(row, work.queries, work.keys.length) for row in own]
        sink = None
        if self.sinks is not None:
            sink = select(work.split == 0, self.sinks[head], -Float32.inf)
        score = self.score
        if self.scales is not None:  # the sign is left to the kernel
            score = score.times(cute.math.absf(self.score_factor(work)))
        softmax = OnlineSoftmax.start(score, sink)
        rows = QueryFragment(first, head, seen, warp_intersection(seen), softmax)
        places = [(head, Offset(first + fragment.own_row(0), 8 * half)) for half in range(2)]
        return rows.modified(self.modifiers, work.queries, work.keys, places)

    def score_factor(self, work: ForwardWork) -> Float32:
        """The product of the scales of FP8 queries and keys."""
        return self.scales.of_scores(work.keys.batch, work.kv_head)

    def store_lse(self, work: ForwardWork, rows: QueryFragment) -> list[Float32]:
        """End the softmax, and return the factors that normalise the output."""
        span, (factors, lses) = work.queries, rows.softmax.finish()
        for half, lse in enumerate(lses):
            token = span.start + rows.first + fragment.own_row(half)
            wanted = (token < span.end) & ((lane_index() & 3) == 0)
            at = (span.batch, rows.head, token)
            store_if(wanted, address_of(self.lse, *at), [lse])
            if self.modifiers is not None and self.modifiers.given.statistics is not None:
                address = address_of(self.modifiers.given.statistics, *at)
                store_if(wanted, address, rows.softmax.statistics(half))
        if self.scales is not None:
            scale = value_of(self.scales.v, work.keys.batch, work.kv_head)
            factors = [factor * scale for factor in factors]
        if self.modifiers is not None:
            return [factor * self.modifiers.given.dropout_scale for factor in factors]
        return factors

    def store_out(
        self, work: ForwardWork, rows: QueryFragment, output: cute.Tensor, factors: Any
    ) -> None:
        fragment.scale_rows(output, factors)
        self._store_rows(work, rows, output)

    def _store_rows(self, work: ForwardWork, rows: QueryFragment, output: cute.Tensor) -> None:
        span = work.queries
        fragment.store_rows(
            output, self.out, span.batch, span.start + rows.first, rows.head, span.end
        )

    def _keys_reached(self, work: ForwardWork, rows: Interval, most_rows: int) -> Interval:
        return self.mask.hull_of_run(rows, most_rows, work.queries, work.keys.length)

    def _rows_of(self, first_fragment: Int32, fragments: int) -> Interval:
        first, last = (self.heads_in_tile.divide(first_fragment + i)[0] for i in (0, fragments - 1))
        return Interval(first * FRAGMENT_ROWS, (last + 1) * FRAGMENT_ROWS)
