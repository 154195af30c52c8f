"""One value head's part of a chunk's dq and dk, over one panel of key columns."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from fa_linear._toolkit.primitives import fragment
from fa_linear._toolkit.primitives.memory import load, registers, store_if
from fa_linear._toolkit.primitives.scalar import exp2, lane_index, select, thread_index
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    SUBCHUNKS,
    SUBTILE,
    VECTOR_BYTES,
)
from fa_linear.delta.kernels.slice_products import PAIR_SUBTILES, SliceProducts, ValueProducts
from fa_linear.delta.kernels.subtiles import subtile_of
from fa_linear.lanes import ALONG_COLUMN, ALONG_ROW, WHOLE_WARP, sum_across


class _GateRowSums(NamedTuple):
    """This thread's part, for each of its two rows. `gate_gradients` explains them."""

    arriving: cute.Tensor
    written: cute.Tensor
    diagonal: cute.Tensor


@dataclass(frozen=True)
class HeadGradients(SliceProducts):
    dq: cute.Tensor
    dk: cute.Tensor

    def apply_decay(self, products: ValueProducts) -> None:
        """Add what passes through the states, and share the rest with the other warps."""
        sums = _GateRowSums(*(registers(2, Float32, 0.0) for _ in _GateRowSums._fields))
        self._add_state_terms(products, sums)
        with_keys = self._multiply_with_keys()
        for i in range(PAIR_SUBTILES):
            self._share_pairs(products, with_keys, sums, i)
        for name, parts in zip(sums._fields, sums, strict=True):
            for half in range(2):
                row = SUBTILE * self.rows + fragment.own_row(half)
                address = self.shared(name) + self.side * VECTOR_BYTES + 4 * row
                store_if((lane_index() & 3) == 0, address, [sum_across(parts[half], ALONG_ROW)])
        address = self.shared("carried") + 4 * (thread_index() >> 5)
        store_if(lane_index() == 0, address, [sum_across(products.state_dstate[0], WHOLE_WARP)])

    @cute.jit
    def add_pair_terms(self) -> None:
        """Every warp takes five subtiles, so the causal half is skipped at no cost in balance."""
        for earlier in cutlass.range(self.rows + 1, unroll=1):
            self._add_from_earlier(earlier)
        for later in cutlass.range(self.rows, SUBCHUNKS, unroll=1):
            self._add_from_later(later)

    def _add_from_earlier(self, earlier: Int32) -> None:
        dscores, dsystem = (subtiles.left(subtile) for subtile in self._pairs(earlier, self.rows))
        for i, subtile in enumerate(self._own_subtiles):
            keys = subtiles.right(subtile_of(self.tile("k"), earlier, subtile))
            self.arithmetic.multiply(self.dq, i, dscores, keys)
            self.arithmetic.multiply(self.dk, i, dsystem, keys)

    def _add_from_later(self, later: Int32) -> None:
        for pairs, name in zip(self._pairs(self.rows, later), ("q", "k"), strict=True):
            transposed = subtiles.left_transposed(pairs)
            for i, subtile in enumerate(self._own_subtiles):
                tokens = subtiles.right(subtile_of(self.tile(name), later, subtile))
                self.arithmetic.multiply(self.dk, i, transposed, tokens)

    def _add_state_terms(self, products: ValueProducts, sums: _GateRowSums) -> None:
        query, read, write = (self._by_row(name) for name in ("query", "read", "write"))
        (total,) = load(self._vector("gate") + 4 * (CHUNK - 1), Float32)
        until_end = [exp2(total - gate) for gate in self._by_row("gate")]
        kept = subtiles.times(until_end, self._by_row("key_norm"))
        for i, subtile in enumerate(self._own_subtiles):
            q, k = (
                self.arithmetic.widen(
                    subtiles.left(subtile_of(self.tile(name), self.rows, subtile))
                )
                for name in ("q", "k")
            )
            for j in range(8):
                half, at = fragment.half(j), 8 * i + j
                dq_term = query[half] * products.dout_state[at]
                dk_term = read[half] * products.dv_state[at]
                self.dq[at] += dq_term
                self.dk[at] += write[half] * products.vnew_dstate[at] - dk_term
                sums.arriving[half] += q[j] * dq_term - k[j] * dk_term
                sums.written[half] += k[j] * products.vnew_dstate[at]
        for half in range(2):
            sums.written[half] *= kept[half]

    def _multiply_with_keys(self) -> tuple[cute.Tensor, cute.Tensor]:
        """This warp's queries and keys times the earlier keys, over the panel."""
        results = [fragment.accumulator(SUBTILE * PAIR_SUBTILES, 0.0) for _ in range(2)]
        for term in range(self.config.tuning.panel // SUBTILE):
            own = [
                subtiles.left(subtile_of(self.tile(name), self.rows, term)) for name in ("q", "k")
            ]
            for i, subtile in enumerate(self._earlier_subtiles):
                keys = subtiles.right_transposed(subtile_of(self.tile("k"), subtile, term))
                for result, words in zip(results, own, strict=True):
                    self.arithmetic.multiply(result, i, words, keys)
        return results[0], results[1]

    @cute.jit
    def _share_pairs(
        self,
        products: ValueProducts,
        with_keys: tuple[cute.Tensor, cute.Tensor],
        sums: _GateRowSums,
        index: Constexpr[int],
    ) -> None:
        earlier = self._earlier_subtiles[index]
        leaving = registers(4, Float32, 0.0)
        if earlier <= self.rows:
            self._decay_pairs(products, with_keys, sums, leaving, index)
        address = self.shared("leaving") + self.rows * VECTOR_BYTES
        address += 4 * (SUBTILE * earlier + fragment.own_column())
        store_if(lane_index() < 4, address, [leaving[0], leaving[1]])
        store_if(lane_index() < 4, address + 32, [leaving[2], leaving[3]])

    def _decay_pairs(
        self,
        products: ValueProducts,
        with_keys: tuple[cute.Tensor, cute.Tensor],
        sums: _GateRowSums,
        leaving: cute.Tensor,
        index: int,
    ) -> None:
        earlier = self._earlier_subtiles[index]
        row_gate, query_norm, key_norm = map(self._by_row, ("gate", "query_norm", "key_norm"))
        gate, beta, earlier_norm = (
            subtiles.by_column(self._vector(name), earlier) for name in ("gate", "beta", "key_norm")
        )
        gap = SUBTILE * (self.rows - earlier) + fragment.own_row(0) - fragment.own_column()
        dscores, dsystem = [], []
        for j in range(8):
            half, at = fragment.half(j), 8 * index + j
            on_diagonal = fragment.column(j) - 8 * half
            decay = exp2(row_gate[half] - gate[j]) * earlier_norm[j]
            dscore = products.dout_vnew[at] * query_norm[half] * decay
            dentry = -products.dv_vnew[at] * key_norm[half] * decay
            dscore = select(gap >= on_diagonal, dscore, 0.0)
            dentry = select(gap > on_diagonal, dentry, 0.0)
            term = dscore * with_keys[0][at] + dentry * with_keys[1][at]
            sums.diagonal[half] += select(gap == on_diagonal, term, 0.0)
            term = select(gap > on_diagonal, term, 0.0)
            sums.arriving[half] += beta[j] * term
            leaving[2 * (j >> 2) + (j & 1)] += term
            dscores.append(dscore * beta[j])
            dsystem.append(dentry * beta[j])
        for j in range(4):
            leaving[j] = sum_across(leaving[j], ALONG_COLUMN)
        self._store_pairs(earlier, dscores, dsystem)

    def _store_pairs(self, earlier: Int32, *gradients: list[Float32]) -> None:
        for subtile, values in zip(self._pairs(earlier, self.rows), gradients, strict=True):
            subtiles.store_subtile(subtile.address, self.arithmetic.narrow(values))
