"""KDA's decayed products of keys with later keys and queries, on their way to the solver.

At each level of `kda/decays.py`, 8 tokens of a subchunk are later than their cut and 8 are
earlier. So the later keys and queries together are one left operand of `mma.sync`, and the earlier
keys are its 8 columns.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from fa_linear._toolkit.primitives import fragment
from fa_linear._toolkit.primitives.memory import load, store, store_if
from fa_linear._toolkit.primitives.scalar import lane_index, select
from fa_linear._toolkit.primitives.shared_memory import PANEL_COLUMNS
from fa_linear.delta.fused.config import (
    BETWEEN_BYTES,
    DIM,
    PAIR_PRODUCTS,
    WITHIN_BYTES,
    WITHIN_PITCH,
)
from fa_linear.delta.fused.kda_tiles import (
    KdaTiles,
    LaneTokens,
    own_panel,
    own_rows,
    own_subchunk,
)
from fa_linear.delta.fused.solver import Products, subchunks_of
from fa_linear.delta.kda.config import CHANNELS_BYTES
from fa_linear.delta.kda.decays import halves
from fa_linear.delta.kda.problem import store_words
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.layouts import SUBCHUNKS, SUBTILE, SUBTILE_BYTES
from fa_linear.delta.kernels.subtiles import SubtileMath, subtile_of, times


@dataclass(frozen=True)
class PairProducts:
    arithmetic: Constexpr[SubtileMath]
    buffer: Int32

    def write_level(self, tokens: LaneTokens, tiles: KdaTiles, level: int) -> None:
        """The operands pass through this warp's rows of the tiles."""
        cuts = list(halves(level))
        k, q = zip(*(tokens.readers(later) for _, later in cuts), strict=True)
        left, right = own_rows(tiles.k), own_rows(tiles.written)
        readers = [word for words in (*k, *q) for word in words]
        store_words(left, readers, range(len(readers)))
        store_words(right, [x for earlier, _ in cuts for x in tokens.writers(earlier)], range(8))
        cute.arch.sync_warp()

        products, lane = fragment.accumulator(8, 0.0), lane_index()
        for first in range(0, PANEL_COLUMNS, 2 * SUBTILE):
            columns = right.from_column(first + 8 * (lane >> 3))
            keys = columns.load_matrices(lane & 7, 4, transposed=False)
            for i in range(2):
                readers = subtiles.left(left.from_column(first + SUBTILE * i))
                self.arithmetic.multiply(products, 0, readers, keys[2 * i : 2 * i + 2])
        cute.arch.sync_warp()

        def token(index: Int32) -> Int32:
            """Of the 8 earlier ones. Its partner across the cut follows it by `1 << level`."""
            return index + ((index >> level) << level)

        row, square = fragment.own_row(0), self._square(own_subchunk(), own_panel())
        for i in range(2):
            column = fragment.own_column() + i
            address = square + WITHIN_PITCH * token(column) + 8 * (token(row) + (1 << level))
            store_if(row >> level == column >> level, address, [products[i], products[2 + i]])

    @cute.jit
    def write_between(self, tiles: Constexpr[KdaTiles], totals: Int32, pair: Int32) -> None:
        """One warp takes a pair of subchunks. The tiles start and end with their subchunks."""
        earlier, later = subchunks_of(pair)
        products = fragment.accumulator(2 * SUBTILE, 0.0)
        for term in cutlass.range(DIM // SUBTILE, unroll_full=True):
            self._add_between(products, tiles, totals, earlier, later, term)
        for i in cutlass.range_constexpr(4):
            values = [
                products[4 * i],
                products[4 * i + 1],
                products[4 * i + 2],
                products[4 * i + 3],
            ]
            store(self._between(pair, i), values)

    def _add_between(
        self,
        products: cute.Tensor,
        tiles: KdaTiles,
        totals: Int32,
        earlier: Int32,
        later: Int32,
        term: Int32,
    ) -> None:
        passed = (select(earlier + i < later, earlier + i, SUBCHUNKS) for i in (1, 2))
        decays = times(*(subtiles.by_column(totals + i * CHANNELS_BYTES, term) for i in passed))
        left, right = self.arithmetic.narrow(decays[:2] + decays[4:6])
        keys = subtiles.left(subtile_of(tiles.written, earlier, term))
        keys = self.arithmetic.rounded_products(keys, [left, left, right, right])
        for i, tile in enumerate((tiles.k, tiles.q)):
            readers = subtiles.right_transposed(subtile_of(tile, later, term))
            self.arithmetic.multiply(products, i, keys, readers)

    def read_within(self, own_scores: Int32, subchunk: Int32) -> Products:
        """`own_scores` is the vector of each token's key times its query."""
        diagonal = subtiles.by_row(own_scores, subchunk)
        with_keys, with_queries = [], []
        for first in range(0, 8, 2):
            row = fragment.own_row(fragment.half(first))
            column = fragment.own_column() + fragment.column(first)
            own = WITHIN_PITCH * row + 8 * column
            parts = (load(self._square(subchunk, panel) + own, Float32, 4) for panel in range(2))
            sums = [x + y for x, y in zip(*parts, strict=True)]
            for i in range(2):
                is_written = row < column + i
                with_keys.append(select(is_written, sums[2 * i], 0.0))
                with_queries.append(
                    select(is_written, sums[2 * i + 1], diagonal[fragment.half(first)])
                )
        return with_keys, with_queries

    def read_between(self, pair: Int32) -> Products:
        values = [x for i in range(4) for x in load(self._between(pair, i), Float32, 4)]
        return values[:8], values[8:]

    def _square(self, subchunk: Int32, panel: Int32 | int) -> Int32:
        return self.buffer + (2 * subchunk + panel) * WITHIN_BYTES

    def _between(self, pair: Int32, quartet: int) -> Int32:
        start = self.buffer + PAIR_PRODUCTS.offsets["between"] + pair * BETWEEN_BYTES
        return start + 16 * lane_index() + quartet * SUBTILE_BYTES
