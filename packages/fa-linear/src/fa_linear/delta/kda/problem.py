"""A call of KDA as its kernels see it, and a subchunk's tokens in a warp's registers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, repeat
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import load, store
from fa_linear._toolkit.primitives.scalar import LOG2_E, exp2, lane_index
from fa_linear._toolkit.primitives.sequences import Span
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.kda.config import DK
from fa_linear.delta.kda.decays import TOKENS
from fa_linear.delta.kernels.layouts import SUBTILE
from fa_linear.delta.kernels.predicated import load_or_zero
from fa_linear.delta.kernels.problem import GatedProblem, row_address, row_bytes
from fa_linear.delta.kernels.subtiles import SubtileMath, Words, times
from fa_linear.streaming.vectors import advanced

ByChannel = list[list[Float32]]  # for each of a lane's channels, a value for each token


@dataclass(frozen=True)
class KdaProblem(GatedProblem):
    """q and k have a head for each value head."""

    def channel_float(
        self, base: Int64, span: Span, row: Int32, head: Int32, channel: Int32
    ) -> Int64:
        """An element of a contiguous tensor that is shaped like g."""
        return base + DK * self.token_float(Int64(0), span, row, head) + Int64(4 * channel)

    @property
    def gate_pitch(self) -> Int64:
        """The bytes from one token's g to the next one's."""
        return Int64(self.v_heads) * (4 * DK)

    def gates(
        self, span: Span, head: Int32, subchunk: Int32, channel: Int32, count: int
    ) -> list[Float32]:
        """Of `count` channels from `channel` on, by token. Past the chunk's end they are 0."""
        first = SUBTILE * subchunk
        start = self.channel_float(self.g, span, first, head, channel)
        g = _read_tokens(start, self.gate_pitch, span.length - first, Float32, count)
        return [gate for gates in g for gate in gates]


def decays_of(gates: list[Float32]) -> ByChannel:
    count = len(gates) // SUBTILE
    return [[exp2(gate * LOG2_E) for gate in gates[i::count]] for i in range(count)]


def read_words(x: cute.Tensor, span: Span, head: Int32, subchunk: Int32, channel: Int32) -> Words:
    """The words of q or k that hold a channel. Past the chunk's end they are 0."""
    first = SUBTILE * subchunk
    start = row_address(x, span, first, head) + Int64(4 * (channel >> 1))
    return [word for (word,) in _read_tokens(start, row_bytes(x), span.length - first, Int32, 1)]


def _read_tokens(
    start: Int64, pitch: Int64, tokens: Int32, dtype: Any, count: int
) -> list[list[Any]]:
    places = enumerate(token_addresses(start, pitch))
    return [load_or_zero(tokens > t, address, dtype, count) for t, address in places]


def token_addresses(address: Int64, pitch: Int64) -> Iterator[Int64]:
    return accumulate(repeat(pitch, SUBTILE - 1), advanced, initial=address)


def decayed(arithmetic: SubtileMath, words: Words, factors: ByChannel) -> Words:
    by_token = [factor for pair in zip(*factors, strict=True) for factor in pair]
    return arithmetic.narrow(times(arithmetic.widen(words), by_token))


def load_words(tile: Tile, tokens: range = TOKENS) -> Words:
    return [load(_word_address(tile, t), Int32)[0] for t in tokens]


def store_words(tile: Tile, words: Words, tokens: range = TOKENS) -> None:
    for t, word in zip(tokens, words, strict=True):
        store(_word_address(tile, t), [word])


def _word_address(tile: Tile, row: int) -> Int32:
    """Of this lane's two channels, in a view that starts a panel."""
    return tile.chunk(row, lane_index() >> 2) + 4 * (lane_index() & 3)
