"""The products of one chunk by wgmma. Four warps' fragments of the state are its 64 rows."""

from dataclasses import dataclass

from cutlass import Int32, cute

from fa_linear._toolkit.primitives import fragment, wgmma
from fa_linear._toolkit.primitives.memory import load
from fa_linear._toolkit.primitives.scalar import lane_index, thread_index
from fa_linear._toolkit.primitives.tile import Tile, Transposed
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.chunk_mma import ChunkMma, operands
from fa_linear.delta.kernels.layouts import CHUNK, SUBCHUNKS, SUBTILE, triangle_offset
from fa_linear.delta.kernels.subtiles import Words

_TOKENS = range(SUBCHUNKS)


@dataclass(frozen=True)
class WarpgroupChunkMma(ChunkMma):
    """What a `start` method returns or adds is there after `wgmma.wait`."""

    values: Tile  # the block's columns of v or dout
    written: Tile  # the keys that write to the state. Those in `k` read it

    def own_values(self) -> list[Words]:
        columns = self.values.from_column(SUBTILE * (thread_index() >> 5))
        own = columns.chunk(fragment.own_row(0), (lane_index() >> 1) & 1) + 8 * (lane_index() & 1)
        octets = (load(own + 1024 * octet, Int32, 2) for octet in range(CHUNK // 8))
        return operands([word for words in octets for word in words])

    def rounded_state(self) -> list[Words]:
        terms = range(cute.size(self.state) // 8)
        return [self.arithmetic.narrow(subtiles.elements(self.state, term)) for term in terms]

    def start_projection(self, state: list[Words], tile: Tile) -> cute.Tensor:
        result = fragment.accumulator(CHUNK)
        wgmma.multiply(result, self.arithmetic.operand(state), tile, 2 * cute.size(self.state))
        return result

    def start_adding(self, scaled: list[Words], tile: Tile) -> None:
        """Add the tile's tokens to the state."""
        wgmma.multiply(
            self.state, self.arithmetic.operand(scaled), Transposed(tile), CHUNK, accumulate=True
        )

    def start_triangle(self, lefts: list[Words], triangle: int, *, to_later: bool) -> cute.Tensor:
        result = fragment.accumulator(CHUNK)
        pairs = [(earlier, later) for earlier in _TOKENS for later in _TOKENS[earlier:]]
        terms = [
            wgmma.SquareTerm(
                *((later, earlier) if to_later else (earlier, later)),
                self.record + triangle + triangle_offset(earlier, later),
            )
            for earlier, later in pairs
        ]
        wgmma.multiply_squares(result, self.arithmetic.operand(lefts), terms, transposed=to_later)
        return result
