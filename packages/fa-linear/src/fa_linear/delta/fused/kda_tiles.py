"""KDA's decayed tiles. A warp has a subchunk and a panel, and a lane two channels.

Factors are rounded to 16 bits and multiplied two at a time, which takes a third of the
instructions. None exceeds 1, so nothing overflows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int32

from fa_linear._toolkit.primitives.memory import load, store_if
from fa_linear._toolkit.primitives.scalar import lane_index, select, thread_index
from fa_linear._toolkit.primitives.shared_memory import PANEL_COLUMNS
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.fused.scan import FusedChunkMma
from fa_linear.delta.kda.config import CHANNELS_BYTES, TILE_BYTES, KdaRecord
from fa_linear.delta.kda.decays import TOKENS, since_start, until_end
from fa_linear.delta.kda.problem import ByChannel, KdaProblem, store_words
from fa_linear.delta.kernels.layouts import CHUNK, SUBCHUNKS, SUBTILE
from fa_linear.delta.kernels.problem import DeltaChunk
from fa_linear.delta.kernels.subtiles import SubtileMath, Words, times
from fa_linear.streaming.vectors import prefetch

_LINE_CHANNELS = 32  # of g, in 128 bytes


def own_subchunk() -> Int32:
    return (thread_index() >> 5) & (SUBCHUNKS - 1)


def own_panel() -> Int32:
    return thread_index() >> 7


def own_channel() -> Int32:
    return PANEL_COLUMNS * own_panel() + 2 * lane_index()


def own_rows(tile: Tile) -> Tile:
    return tile.view(SUBTILE * own_subchunk(), own_panel())


def prefetch_gates(problem: KdaProblem, chunk: DeltaChunk, head: Int32) -> None:
    row, channel = thread_index() >> 2, _LINE_CHANNELS * (thread_index() & 3)
    address = problem.channel_float(problem.g, chunk.inputs, row, head, channel)
    prefetch(row < chunk.inputs.length, address)


class KdaTiles(NamedTuple):
    """Keys and queries decayed since some start, and keys decayed until some end."""

    k: Tile
    q: Tile
    written: Tile

    @staticmethod
    def at(address: Int32, dtype: Any) -> "KdaTiles":
        return KdaTiles(*(Tile(address + i * TILE_BYTES, CHUNK, dtype) for i in range(3)))


@dataclass(frozen=True)
class KdaChunkMma(FusedChunkMma):
    def decay(self) -> None:
        self.decay_channels(self.record + KdaRecord.DECAY)


@dataclass(frozen=True)
class LaneTokens:
    """A word of q and of k for each token of the subchunk. Without q, it yields none."""

    arithmetic: SubtileMath
    q: Words
    k: Words
    decays: ByChannel

    def readers(self, tokens: range = TOKENS, outer: Any = None) -> tuple[Words, Words]:
        """Keys and queries, decayed by `outer` and then since the first of these tokens."""
        decays = self._with_outer(outer, tokens[0])
        factors = self._rounded([since_start(own, tokens) for own in decays])
        k, q = (x[tokens.start : tokens.stop] for x in (self.k, self.q))
        multiply = self.arithmetic.rounded_products
        return multiply(k, factors), multiply(q, factors) if q else []

    def writers(self, tokens: range = TOKENS, outer: Any = None) -> Words:
        """Keys, decayed until the last of these tokens and then by `outer`."""
        k, decays = self.k[tokens.start : tokens.stop], self._with_outer(outer, tokens[-1])
        factors = self._rounded([until_end(own, tokens)[:-1] for own in decays])
        multiply = self.arithmetic.rounded_products
        last = k[-1:] if outer is None else multiply(k[-1:], self.arithmetic.narrow(outer))
        return multiply(k[:-1], factors) + last

    def totals(self) -> list[Float32]:
        return [since_start(own)[-1] for own in self.decays]

    def within_subchunk(self) -> list[Words]:
        """This warp's rows of `KdaTiles` that start and end with its subchunk."""
        return [*self.readers(), self.writers()]

    def within_chunk(self, totals: Int32, record: Int32) -> list[Words]:
        """The same for the chunk, given each subchunk's decay. The chunk's goes to the record."""
        subchunk, own = own_subchunk(), 4 * own_channel()
        before = after = 2 * [Float32(1)]
        for i in range(SUBCHUNKS):
            total = load(totals + own + i * CHANNELS_BYTES, Float32, 2)
            before = times(before, [select(subchunk > i, x, 1.0) for x in total])
            after = times(after, [select(subchunk < i, x, 1.0) for x in total])
        store_if(subchunk == SUBCHUNKS - 1, record + KdaRecord.DECAY + own, times(before, total))
        return [*self.readers(outer=before), self.writers(outer=after)]

    def _with_outer(self, outer: list[Float32] | None, token: int) -> ByChannel:
        """A running product that begins with this token then includes `outer`."""
        if outer is None:
            return self.decays
        pairs = zip(self.decays, outer, strict=True)
        return [[*own[:token], own[token] * factor, *own[token + 1 :]] for own, factor in pairs]

    def _rounded(self, factors: ByChannel) -> Words:
        by_token = [x for pair in zip(*factors, strict=True) for x in pair]
        return self.arithmetic.narrow(by_token) if by_token else []


def store_own_rows(tiles: KdaTiles, rows: Sequence[Words]) -> None:
    for tile, words in zip(tiles, rows, strict=True):
        store_words(own_rows(tile), words, range(len(words)))
