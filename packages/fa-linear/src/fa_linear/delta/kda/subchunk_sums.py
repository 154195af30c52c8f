"""The gradient pass between subchunks, on the tensor cores. A warp has 16 tokens and 64 channels.

It finds the gradients of three tiles in shared memory: q and k decayed since the start of their
subchunk, and the written keys decayed until its end. Each sum walks towards the warp's subchunk,
and is multiplied by the decay of each one that it passes.

The terms that pass a whole subchunk are summed by channel, for its dg:

- `to_subchunk[i - 1][m]`: to subchunk i, from all that precedes m, decayed until the end of m
- `to_state[j]`: from subchunk j to the state after the chunk, decayed until the end of j
- `carried`: from the state before the chunk to the state after it, undecayed
"""

from collections.abc import Iterable
from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from fa_linear._toolkit.primitives import fragment
from fa_linear._toolkit.primitives.memory import load, registers, store, store_if
from fa_linear._toolkit.primitives.scalar import lane_index, select
from fa_linear.delta.kda.config import CHANNELS_BYTES, DK, SQUARE_BYTES
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.layouts import SUBCHUNKS, SUBTILE
from fa_linear.delta.kernels.slice_products import PAIR_SUBTILES, SliceProducts, ValueProducts
from fa_linear.delta.kernels.subtiles import SharedSubtile, Words, subtile_of, times
from fa_linear.lanes import ALONG_COLUMN, sums_across
from fa_linear.streaming.vectors import load_floats


def _by_column(values: list[Float32]) -> list[Float32]:
    """Add a thread's two rows of a subtile."""
    return [values[i] + values[i + 2] for i in (0, 1, 4, 5)]


@dataclass(frozen=True)
class SubchunkSums(SliceProducts):
    """The three gradients grow in `dout_state`, `dv_state` and `vnew_dstate`."""

    @staticmethod
    def zeros() -> ValueProducts:
        return ValueProducts.zeros(DK)._replace(state_dstate=registers(4, Float32, 0.0))

    def share(self, products: ValueProducts) -> None:
        """Put what other warps need in the place of the stages."""
        for half, (query, read) in enumerate(
            zip(self._by_row("query"), self._by_row("read"), strict=True)
        ):
            for sums, factor in (
                (products.dout_state, query),
                (products.dout_vnew, query),
                (products.dv_state, -read),
                (products.dv_vnew, -read),
            ):
                for i in fragment.row_elements(sums, half):
                    sums[i] *= factor
        for i in range(PAIR_SUBTILES):
            self._share_pairs(products, i)
        carried = [products.state_dstate[i] for i in range(4)]
        self._store_columns(self.shared("carried"), self._carried_subtile, carried)
        target = self.shared("to_state") + self.rows * CHANNELS_BYTES
        self._store_terms(target, [("written", products.vnew_dstate)])

    @cute.jit
    def add_other_subchunks(self, products: ValueProducts) -> None:
        """Every warp takes three."""
        for earlier in cutlass.range(self.rows, unroll=1):
            self._add_earlier(products, earlier)
        for done in cutlass.range(SUBCHUNKS - 1 - self.rows, unroll=1):
            self._add_later(products, SUBCHUNKS - 1 - done)

    def passing(self, channel: Int32) -> Float32:
        """After a barrier: the sum of the terms that go from before this subchunk to after it."""

        def value(name: str, index: Int32 | int) -> Float32:
            return load(self.shared(name) + index * CHANNELS_BYTES + 4 * channel, Float32)[0]

        totals, terms = [value("totals", i) for i in range(SUBCHUNKS)], value("carried", 0)
        for i, total in enumerate(totals):
            terms = select(self.rows >= i, terms * total, terms)
            terms = select(self.rows > i, terms + value("to_state", i), terms)
        for i in reversed(range(1, SUBCHUNKS)):
            arriving = value("to_subchunk", (i - 1) * SUBCHUNKS + self.rows)
            terms = select(self.rows < i, terms * totals[i] + arriving, terms)
        return terms

    def square(self, which: int) -> Int32:
        """The floats of dscores (0) or dsystem (1) within this subchunk, by later token."""
        return self.shared("squares") + (2 * self.rows + which) * SQUARE_BYTES

    def write_factors(self) -> list[Float32]:
        """What makes this subchunk's keys written keys."""
        return load_floats(self._vector("write") + 4 * SUBTILE * self.rows, Float32, SUBTILE)

    def _add_carried(self, products: ValueProducts, stage: Int32) -> None:
        state, dstate = (
            self.arithmetic.widen(subtiles.left(SharedSubtile(address)))
            for name in ("state", "state_gradient")
            for address in [self._subtile(stage, name, self._carried_subtile)]
        )
        for i, term in enumerate(_by_column(times(state, dstate))):
            products.state_dstate[i] += term

    @property
    def _carried_subtile(self) -> Int32:
        return SUBCHUNKS * self.side + self.rows

    @cute.jit
    def _share_pairs(self, products: ValueProducts, index: Constexpr[int]) -> None:
        earlier = self._earlier_subtiles[index]
        pairs = [subtiles.elements(x, index) for x in (products.dout_vnew, products.dv_vnew)]
        if earlier < self.rows:
            self._store_subtiles(earlier, pairs)
        if earlier == self.rows:
            self._store_squares(pairs)

    def _store_subtiles(self, earlier: Int32, pairs: list[list[Float32]]) -> None:
        for subtile, values in zip(self._pairs(earlier, self.rows), pairs, strict=True):
            subtiles.store_subtile(subtile.address, self.arithmetic.narrow(values))

    def _store_squares(self, pairs: list[list[Float32]]) -> None:
        for which, values in enumerate(pairs):
            for i in range(0, 8, 2):
                row = fragment.own_row(fragment.half(i))
                column = fragment.own_column() + fragment.column(i)
                store(self.square(which) + 4 * (SUBTILE * row + column), values[i : i + 2])

    def _add_earlier(self, products: ValueProducts, earlier: Int32) -> None:
        sums = [products.dout_state, products.dv_state]
        self._decay(sums, earlier)
        index = (self.rows - 1) * SUBCHUNKS + earlier
        target = self.shared("to_subchunk") + index * CHANNELS_BYTES
        self._store_terms(target, list(zip(("q", "k"), sums, strict=True)))
        lefts = map(subtiles.left, self._pairs(earlier, self.rows))
        self._add_products(zip(sums, lefts, strict=True), "written", earlier)

    def _add_later(self, products: ValueProducts, later: Int32) -> None:
        self._decay([products.vnew_dstate], later)
        for pairs, name in zip(self._pairs(self.rows, later), ("q", "k"), strict=True):
            terms = [(products.vnew_dstate, subtiles.left_transposed(pairs))]
            self._add_products(terms, name, later)

    def _add_products(
        self, terms: Iterable[tuple[cute.Tensor, Words]], tile: str, subchunk: Int32
    ) -> None:
        lefts = list(terms)
        for i, subtile in enumerate(self._own_subtiles):
            tokens = subtiles.right(subtile_of(self.tile(tile), subchunk, subtile))
            for result, left in lefts:
                self.arithmetic.multiply(result, i, left, tokens)

    def _decay(self, sums: list[cute.Tensor], subchunk: Int32) -> None:
        for i, subtile in enumerate(self._own_subtiles):
            total = subtiles.by_column(self.shared("totals") + subchunk * CHANNELS_BYTES, subtile)
            for result in sums:
                subtiles.assign(result, i, times(subtiles.elements(result, i), total))

    def _store_terms(self, target: Int32, gradients: list[tuple[str, cute.Tensor]]) -> None:
        """For each channel, the sum of this warp's tokens of these tiles times their gradients."""
        for i, subtile in enumerate(self._own_subtiles):
            terms = [Float32(0)] * 8
            for name, gradient in gradients:
                words = subtiles.left(subtile_of(self.tile(name), self.rows, subtile))
                more = times(self.arithmetic.widen(words), subtiles.elements(gradient, i))
                terms = [x + y for x, y in zip(terms, more, strict=True)]
            self._store_columns(target, subtile, _by_column(terms))

    @staticmethod
    def _store_columns(target: Int32, subtile: Int32, parts: list[Float32]) -> None:
        """Add `_by_column`'s results across the warp."""
        sums = sums_across(parts, ALONG_COLUMN)
        own = target + 4 * (SUBTILE * subtile + fragment.own_column())
        store_if(lane_index() < 4, own, sums[:2])
        store_if(lane_index() < 4, own + 32, sums[2:])
