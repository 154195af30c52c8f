"""The gradient pass's sums over value columns, which it streams a slice at a time.

A warp has 16 tokens as its rows. As its columns it has half of the panel, or, in the matrices over
pairs of tokens, half of the earlier tokens.
"""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Constexpr, Float32, Int32, cute

from fa_linear._toolkit.primitives import fragment, wgmma
from fa_linear._toolkit.primitives.memory import load, registers, shared_base
from fa_linear._toolkit.primitives.scalar import lane_index, thread_index
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.config import GRADIENT_WARPS, DeltaConfig
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    SLICE_ROW_BYTES,
    SUBCHUNKS,
    SUBTILE,
    SUBTILE_BYTES,
    ChunkRecord,
    triangle_offset,
)
from fa_linear.delta.kernels.subtiles import SharedSubtile, SubtileMath, Words

PAIR_SUBTILES = SUBCHUNKS // 2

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
        widths = 3 * [panel // 2] + 2 * [SUBTILE * PAIR_SUBTILES]
        return ValueProducts._make(
            [*(fragment.accumulator(width, 0.0) for width in widths), registers(1, Float32, 0.0)]
        )


@dataclass(frozen=True)
class SliceProducts:
    config: Constexpr[DeltaConfig]
    arithmetic: Constexpr[SubtileMath]
    rows: Int32  # which subtile of tokens
    side: Int32  # which half of the columns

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
        return [self.side * PAIR_SUBTILES + i for i in range(PAIR_SUBTILES)]

    def _by_row(self, name: str) -> list[Float32]:
        return subtiles.by_row(self._vector(name), self.rows)

    def _vector(self, name: str) -> Int32:
        return self.shared("vectors") + ChunkRecord.vector(name)
