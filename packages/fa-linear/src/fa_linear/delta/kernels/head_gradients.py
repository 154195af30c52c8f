"""One value head's part of a chunk's dq and dk, over one panel of key columns.

A warp has 16 tokens as its rows. As its columns it has half of the panel, or, in the matrices over
pairs of tokens, half of the earlier tokens.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from fa_linear._toolkit.primitives import fragment, wgmma
from fa_linear._toolkit.primitives.memory import load, registers, shared_base, store_if
from fa_linear._toolkit.primitives.scalar import exp2, lane_index, select, thread_index
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.config import GRADIENT_WARPS, DeltaConfig
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    SLICE_ROW_BYTES,
    SUBCHUNKS,
    SUBTILE,
    SUBTILE_BYTES,
    VECTOR_BYTES,
    ChunkRecord,
    triangle_offset,
)
from fa_linear.delta.kernels.subtiles import SharedSubtile, SubtileMath, Words, subtile_of
from fa_linear.lanes import ALONG_COLUMN, ALONG_ROW, WHOLE_WARP, sum_across

_PAIR_SUBTILES = SUBCHUNKS // 2

# Consecutive subtiles in shared memory, and the results that gain a left operand times them.
_Operands = tuple[Int32, list[tuple[cute.Tensor, Words]]]


class ValueProducts(NamedTuple):
    """Everything that is summed over the value columns."""

    dout_state: cute.Tensor
    dv_state: cute.Tensor
    vnew_dstate: cute.Tensor
    dout_vnew: cute.Tensor
    dv_vnew: cute.Tensor
    state_dstate: cute.Tensor  # one float a thread

    @staticmethod
    def zeros(panel: int) -> "ValueProducts":
        widths = 3 * [panel // 2] + 2 * [SUBTILE * _PAIR_SUBTILES]
        return ValueProducts._make(
            [*(fragment.accumulator(width, 0.0) for width in widths), registers(1, Float32, 0.0)]
        )


class _GateRowSums(NamedTuple):
    """This thread's part, for each of its two rows. `gate_gradients` explains them."""

    arriving: cute.Tensor
    written: cute.Tensor
    diagonal: cute.Tensor


@dataclass(frozen=True)
class HeadGradients:
    config: Constexpr[DeltaConfig]
    arithmetic: Constexpr[SubtileMath]
    rows: Int32  # which subtile of tokens
    side: Int32  # which half of the columns
    dq: cute.Tensor
    dk: cute.Tensor

    def shared(self, name: str) -> Int32:
        return shared_base() + self.config.gradient_memory.offsets[name]

    def staged(self, stage: Int32, name: str) -> Int32:
        memory = self.config.gradient_stage
        return self.shared("stages") + stage * memory.size + memory.offsets[name]

    def tile(self, name: str) -> Tile:
        return Tile(self.shared(name), CHUNK, self.arithmetic.dtype)

    def add_slice(self, products: ValueProducts, stage: Int32) -> None:
        """Add the terms of 16 value columns. With `warpgroups`, they are there after a wait."""
        dout, dv = (self._tokens(stage, name) for name in ("dout", "dv"))
        own = self._own_subtiles[0]
        state, dstate = (self._subtile(stage, name, own) for name in ("state", "state_gradient"))
        earlier = self._subtile(stage, "v_new", self._earlier_subtiles[0])
        v_new = subtiles.left_transposed(SharedSubtile(self._subtile(stage, "v_new", self.rows)))
        multiply = self._start_products if self.config.tuning.warpgroups else self._multiply
        multiply(
            (state, [(products.dout_state, dout), (products.dv_state, dv)]),
            (earlier, [(products.dout_vnew, dout), (products.dv_vnew, dv)]),
            (dstate, [(products.vnew_dstate, v_new)]),
        )
        self._add_carried(products, stage)

    def _add_carried(self, products: ValueProducts, stage: Int32) -> None:
        words = self.config.tuning.panel * SUBTILE // (2 * 32 * GRADIENT_WARPS)
        state, dstate = (
            load(self.staged(stage, name) + 4 * words * thread_index(), Int32, words)
            for name in ("state", "state_gradient")
        )
        for term in subtiles.times(self.arithmetic.widen(state), self.arithmetic.widen(dstate)):
            products.state_dstate[0] += term

    def apply_decay(self, products: ValueProducts) -> None:
        """Add what passes through the states, and share the rest with the other warps."""
        sums = _GateRowSums(*(registers(2, Float32, 0.0) for _ in _GateRowSums._fields))
        self._add_state_terms(products, sums)
        with_keys = self._multiply_with_keys()
        for i in range(_PAIR_SUBTILES):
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

    def _multiply(self, *operands: _Operands) -> None:
        for first, terms in operands:
            for i in range(cute.size(terms[0][0]) // 8):
                right = subtiles.right(SharedSubtile(first + i * SUBTILE_BYTES))
                for result, left in terms:
                    self.arithmetic.multiply(result, i, left, right)

    def _start_products(self, *operands: _Operands) -> None:
        operand = self.arithmetic.operand
        wgmma.add_runs_of_squares(
            [
                (result, operand([left]), first)
                for first, terms in operands
                for result, left in terms
            ]
        )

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
        results = [fragment.accumulator(SUBTILE * _PAIR_SUBTILES, 0.0) for _ in range(2)]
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
        for subtile, values in zip(
            self._pairs(earlier, self.rows), (dscores, dsystem), strict=True
        ):
            subtiles.store_subtile(subtile.address, self.arithmetic.narrow(values))

    def _tokens(self, stage: Int32, name: str) -> Words:
        """This warp's tokens of a slice as a left operand, with columns in the scans' order."""
        own = self.staged(stage, name) + self.rows * (SUBTILE * SLICE_ROW_BYTES) + 8 * lane_index()
        upper, lower = (load(own + 8 * half * SLICE_ROW_BYTES, Int32, 2) for half in range(2))
        return [upper[0], lower[0], upper[1], lower[1]]

    def _subtile(self, stage: Int32, name: str, index: Int32) -> Int32:
        return self.staged(stage, name) + index * SUBTILE_BYTES

    def _pairs(self, earlier: Int32, later: Int32) -> list[SharedSubtile]:
        """Here the rows of a subtile are the later tokens."""
        offset = triangle_offset(earlier, later)
        return [SharedSubtile(self.shared(name) + offset) for name in ("dscores", "dsystem")]

    @property
    def _own_subtiles(self) -> list[Int32]:
        count = self.config.tuning.panel // (2 * SUBTILE)
        return [self.side * count + i for i in range(count)]

    @property
    def _earlier_subtiles(self) -> list[Int32]:
        return [self.side * _PAIR_SUBTILES + i for i in range(_PAIR_SUBTILES)]

    def _by_row(self, name: str) -> list[Float32]:
        return subtiles.by_row(self._vector(name), self.rows)

    def _vector(self, name: str) -> Int32:
        return self.shared("vectors") + ChunkRecord.vector(name)
