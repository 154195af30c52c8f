"""Which rows each block of the backward keeps and streams, and what it does to one score.

One kernel keeps queries and finds dQ. The other keeps keys and finds dK and dV: of a sequence's
keys, which it stores, or of one token's list, which it adds to sums in fp32.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint8, cute

from ..attention.inputs import AttentionInputs
from ..attention.kv_cache import KvCache
from ..attention.mask import Interval, IntervalMask, no_keys, warp_hull
from ..attention.softmax import ScoreTransform, cap_derivative
from ..primitives.memory import load, registers
from ..primitives.scalar import Divisor, ceil_div, divide, exp2, lane_index, larger, select, smaller
from ..primitives.sequences import KEYS, QUERIES, Sequence, Sequences
from .key_rows import KeyRows
from .query_rows import QueryNote, QueryRows, Records


class GradientTensors(NamedTuple):
    out: cute.Tensor
    dout: cute.Tensor
    dq: cute.Tensor
    dk: cute.Tensor
    dv: Any  # None if the values are latent
    lse: cute.Tensor
    dlse: cute.Tensor
    dsinks_by_row: Any  # shaped like lse
    bias: Any  # boolean
    has_dlse: Int32  # if not, `dlse` is a stand-in


@dataclass(frozen=True)
class WideBackwardPass:
    inputs: AttentionInputs
    tensors: GradientTensors
    lists: Any
    records: Records
    sequences: Sequences
    mask: IntervalMask
    score: ScoreTransform
    group: Divisor

    def most_tiles(self, side: int) -> Int32:
        """For the host. `side` is the one that is kept."""
        if self.lists is None:
            return self.sequences.most_tiles(side)
        return self.inputs.q.shape[0] * self.inputs.q.shape[1] * self._tiles_of_token(side)

    def has_work(self, side: int, tile: Int32) -> Boolean:
        """For a tile below `most_tiles`."""
        return tile < self.sequences.total_tiles(side) if self.lists is None else Boolean(True)

    def describe(self, side: int, tile: Int32, kv_head: Int32) -> tuple[QueryRows, KeyRows]:
        """A tile's rows, and those of the other side that it meets. A whole warp calls this."""
        if self.lists is not None:
            return self._describe_chosen(side, tile, kv_head)
        sequence = self.sequences.holding(side, tile)
        runs = self._of_query_tile if side == QUERIES else self._of_key_tile
        return self.rows(sequence, kv_head, *runs(sequence, tile - sequence.first_tiles[side]))

    def rows(
        self, sequence: Sequence, kv_head: Int32, rows: Interval, keys: Interval
    ) -> tuple[QueryRows, KeyRows]:
        place = (sequence.queries, sequence.keys.start, kv_head, self.group, rows)
        key_rows = KeyRows(KvCache.of(self.inputs), sequence.keys, kv_head, keys)
        return QueryRows(self.records, self.tensors.bias, *place), key_rows

    def first_row(self, sequence: Sequence, rank: Int32) -> Int32:
        """Of a query tile. The last rows see most keys, so they go first. Some tiles are empty."""
        return (self.sequences.tiles_in(QUERIES, sequence.queries.length) - 1 - rank) * self._kept

    def weights(
        self, query: QueryNote, key: Int32, score: Float32, dprob: Float32
    ) -> tuple[Float32, Float32]:
        """dS and P. Both are 0 where the key is hidden, even beside NaN."""
        is_seen = (query.seen.lo <= key) & (key < query.seen.hi)
        if query.bias is not None:
            is_seen &= load(query.bias + Int64(larger(key, 0)), Uint8)[0] != 0
        capped = registers(1, Float32, score)
        self.score.cap(capped)
        # The forward summed the score in another order, so a huge one may exceed its lse.
        exponent = self.score.exponent(capped[0], query.lse)
        prob = exp2(select(exponent > 0.0, Float32(0), exponent))
        dscore = prob * (dprob - query.delta)
        if self.score.to_tanh is not None:
            dscore *= cap_derivative(capped[0])
        return select(is_seen, dscore, 0.0), select(is_seen, prob, 0.0)

    def _of_query_tile(self, sequence: Sequence, rank: Int32) -> tuple[Interval, Interval]:
        queries, group, first = sequence.queries, self.group.value, self.first_row(sequence, rank)
        rows = self._tile_from(first, queries.length * group)
        tokens = Interval(divide(first, group)[0], ceil_div(first + self._kept, group))
        reached = self.mask.hull_of_run(tokens, self._kept, queries, sequence.visible_keys)
        return rows, no_keys().where(rows.is_empty, reached)

    def _of_key_tile(self, sequence: Sequence, rank: Int32) -> tuple[Interval, Interval]:
        keys = self._tile_from(rank * self._kept, sequence.keys.length)
        tokens = self.mask.rows_near(keys, sequence.queries.length, sequence.keys.length)
        if self.mask.key_range is not None:
            tokens = self._tokens_that_see(sequence, keys, tokens)
        end = select(sequence.is_padding == 0, tokens.hi, 0)
        return Interval(smaller(tokens.lo, end) * self.group.value, end * self.group.value), keys

    @cute.jit
    def _tokens_that_see(self, sequence: Sequence, keys: Interval, near: Interval) -> Interval:
        lo, hi = no_keys()
        for token in cutlass.range(near.lo + lane_index(), near.hi, 32, unroll=4):
            seen = self.mask.keys_of(token, sequence.queries, sequence.keys.length)
            meets = seen.meets(keys.lo, self._kept)
            lo, hi = select(meets, smaller(lo, token), lo), select(meets, token + 1, hi)
        return warp_hull([Interval(lo, hi)])

    def _describe_chosen(self, side: int, tile: Int32, kv_head: Int32) -> tuple[QueryRows, KeyRows]:
        number, part = divide(tile, self._tiles_of_token(side))
        batch, row = divide(number, self.inputs.q.shape[1])
        sequence = self.sequences.holding_row(QUERIES, batch, row)
        token, group = row - sequence.queries.start, self.group.value
        runs = [Interval(token * group, (token + 1) * group), Interval(Int32(0), self._listed)]
        runs[side] = self._tile_from(runs[side].lo + part * self._kept, runs[side].hi)
        queries, keys = self.rows(sequence, kv_head, *runs)
        seen = self.mask.keys_of(token, sequence.queries, sequence.visible_keys)
        return queries, keys.chosen(self.lists, Int64(number), seen)

    def _tiles_of_token(self, side: int) -> Int32:
        return ceil_div(self._listed if side == KEYS else self.group.value, self._kept)

    @property
    def _listed(self) -> Int32:
        return Int32(self.lists.length)

    @property
    def _kept(self) -> int:
        return int(self.sequences.tile_rows[QUERIES])

    def _tile_from(self, first: Int32, end: Int32) -> Interval:
        return Interval(first, smaller(first + self._kept, end))
