"""One chunk of the recurrence, and of its transpose, for one warp.

The warp keeps 16 value columns of the state, transposed, as a fragment over the key columns. Every
product then has the warp's own registers on the left, and no warp needs another's results.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from cutlass import Boolean, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import fragment
from fa_linear._toolkit.primitives.memory import load, registers, store_if
from fa_linear._toolkit.primitives.scalar import exp2, lane_index, ptx, select
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.kernels import subtiles
from fa_linear.delta.kernels.config import DeltaConfig
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    SLICE_ROW_BYTES,
    SUBCHUNKS,
    SUBTILE,
    SUBTILE_BYTES,
    ChunkRecord,
    triangle_offset,
)
from fa_linear.delta.kernels.predicated import copy_if, load_or_zero
from fa_linear.delta.kernels.subtiles import SharedSubtile, SubtileMath, Words, subtile_of

_TOKENS = range(SUBCHUNKS)

Factors = list[list[Float32]]  # for each element of each subtile of tokens


def value_column(config: DeltaConfig, half: int) -> Int32:
    """Which of the warp's value columns a row of its fragment stands for.

    Permuted, a thread's part of a token is 8 contiguous bytes.
    """
    if not config.permutes_columns:
        return fragment.own_row(half)
    row = fragment.own_row(0)
    return 4 * (row >> 1) + 2 * half + (row & 1)


@dataclass(frozen=True)
class ValueSlice:
    """A chunk's tokens by 16 value columns, in global memory."""

    address: Int64
    pitch: Int64
    length: Int32

    def fetch(self, target: cute.Tensor) -> None:
        """Start reading. `operands` turns the words into left operands."""
        for octet in range(CHUNK // 8):
            words = load_or_zero(self._has(octet), self._own(octet), Int32, 2)
            target[2 * octet], target[2 * octet + 1] = words

    def stage(self, target: Int32) -> None:
        """Start copying to shared memory, where `staged_operands` reads."""
        lane = lane_index()
        for t in _TOKENS:
            row = SUBTILE * t + (lane >> 1)
            source = self.address + Int64(row) * self.pitch + Int64(16 * (lane & 1))
            size = select(row < self.length, Int32(16), 0)
            copy_if(target + t * SUBTILE_BYTES + 16 * lane, source, None, size)

    def store(self, subtile: int, words: Words) -> None:
        for side in range(2):
            pair = [subtiles.transposed_quarter(word) for word in words[2 * side : 2 * side + 2]]
            octet = 2 * subtile + side
            store_if(self._has(octet), self._own(octet), pair)

    def _has(self, octet: int) -> Boolean:
        return self.length - fragment.own_row(0) > 8 * octet

    def _own(self, octet: int) -> Int64:
        first = (
            self.address + Int64(fragment.own_row(0)) * self.pitch + Int64(8 * (lane_index() & 3))
        )
        return first + 8 * octet * self.pitch


def operands(fetched: cute.Tensor | Words) -> list[Words]:
    return [[subtiles.transposed_quarter(fetched[4 * t + i]) for i in range(4)] for t in _TOKENS]


def staged_operands(staged: Int32) -> list[Words]:
    own = staged + 8 * lane_index()
    octets = (load(own + 8 * octet * SLICE_ROW_BYTES, Int32, 2) for octet in range(CHUNK // 8))
    return operands([word for words in octets for word in words])


@dataclass(frozen=True)
class ChunkMma:
    """A chunk in shared memory, and the state that it acts on."""

    arithmetic: SubtileMath
    state: cute.Tensor
    k: Tile
    q: Tile
    record: Int32

    def project(self, tiles: list[Tile], checkpoint: Int64 | None) -> list[cute.Tensor]:
        """The state's product with each token of each tile."""
        results = [fragment.accumulator(CHUNK, 0.0) for _ in tiles]
        for term in range(cute.size(self.state) // 8):
            self._limit_loads_ahead()
            state = self.arithmetic.narrow(subtiles.elements(self.state, term))
            if checkpoint is not None:
                subtiles.store_subtile(checkpoint + term * SUBTILE_BYTES, state)
            for result, tile in zip(results, tiles, strict=True):
                for t in _TOKENS:
                    tokens = subtiles.right_transposed(subtile_of(tile, t, term))
                    self.arithmetic.multiply(result, t, state, tokens)
        return results

    def project_again(self, tile: Tile) -> cute.Tensor:
        """Adding 0 stops ptxas from keeping the rounded state since the first projection."""
        same = registers(cute.size(self.state), Float32)
        for i in range(cute.size(same)):
            same[i] = ptx("add.rn.f32 {$w0}, {$r0}, 0f00000000;", self.state[i], results=(Float32,))
        return replace(self, state=same).project([tile], None)[0]

    def v_new(self, values: list[Words], k_state: cute.Tensor) -> cute.Tensor:
        """Each value less k times the state just before its token. FLA's v_new is beta times it."""
        residuals = []
        for t in _TOKENS:
            predicted = self._scaled(subtiles.elements(k_state, t), "read", t)
            pairs = zip(self.arithmetic.widen(values[t]), predicted, strict=True)
            residuals.append(self.arithmetic.narrow([value - other for value, other in pairs]))
        v_new = fragment.accumulator(CHUNK, 0.0)
        self._to_later(v_new, residuals, ChunkRecord.INVERSE)
        return v_new

    def output(self, q_state: cute.Tensor, v_new: list[Words]) -> list[Words]:
        self._scale(q_state, "query")
        self._to_later(q_state, v_new, ChunkRecord.SCORES)
        return self.rounded(q_state)

    def value_gradients(self, dout: list[Words], k_dstate: cute.Tensor) -> cute.Tensor:
        """Here the state is the gradient of the state after the chunk."""
        self._scale(k_dstate, "write")
        self._to_earlier(k_dstate, dout, ChunkRecord.SCORES)
        dv = fragment.accumulator(CHUNK, 0.0)
        self._to_earlier(dv, self.rounded(k_dstate), ChunkRecord.INVERSE)
        return dv

    def decay(self) -> None:
        (gate,) = load(self._vector("gate") + 4 * (CHUNK - 1), Float32)
        fragment.scale_rows(self.state, 2 * [exp2(gate)])

    def decay_channels(self, decays: Int32) -> None:
        """KDA's, given a float for each key column."""
        for i in range(cute.size(self.state) // 8):
            values = subtiles.times(subtiles.elements(self.state, i), subtiles.by_column(decays, i))
            subtiles.assign(self.state, i, values)

    def factors(self, name: str) -> Factors:
        return [subtiles.by_column(self._vector(name), t) for t in _TOKENS]

    def scaled_operand(self, values: Iterable[list[Float32]], factors: Factors) -> list[Words]:
        return [self.arithmetic.narrow(subtile) for subtile in map(subtiles.times, values, factors)]

    def add(self, scaled: list[Words], tile: Tile) -> None:
        """Add the tile's tokens to the state."""
        for t in _TOKENS:
            for subtile in range(cute.size(self.state) // 8):
                if subtile % 8 == 0:
                    self._limit_loads_ahead()
                tokens = subtiles.right(subtile_of(tile, t, subtile))
                self.arithmetic.multiply(self.state, subtile, scaled[t], tokens)

    def add_read_gradients(self, dv: cute.Tensor, dout: list[Words]) -> None:
        """Add to the state's gradient what the keys and the queries give it."""
        negated = [[-x for x in subtiles.elements(dv, t)] for t in _TOKENS]
        self.add(self.scaled_operand(negated, self.factors("read")), self.k)
        self.add(
            self.scaled_operand(map(self.arithmetic.widen, dout), self.factors("query")), self.q
        )

    def rounded(self, accumulator: cute.Tensor) -> list[Words]:
        return [self.arithmetic.narrow(subtiles.elements(accumulator, t)) for t in _TOKENS]

    def _limit_loads_ahead(self) -> None:
        """Beside the widest state, ptxas would load operands so early that it has to spill."""
        if cute.size(self.state) > 64:
            cute.arch.sync_warp()

    def _to_later(self, result: cute.Tensor, lefts: list[Words], triangle: int) -> None:
        for earlier in _TOKENS:
            self._limit_loads_ahead()
            for later in _TOKENS[earlier:]:
                subtile = SharedSubtile(self.record + triangle + triangle_offset(earlier, later))
                self.arithmetic.multiply(result, later, lefts[earlier], subtiles.right(subtile))

    def _to_earlier(self, result: cute.Tensor, lefts: list[Words], triangle: int) -> None:
        for later in reversed(_TOKENS):
            self._limit_loads_ahead()
            for earlier in _TOKENS[: later + 1]:
                subtile = SharedSubtile(self.record + triangle + triangle_offset(earlier, later))
                other = subtiles.right_transposed(subtile)
                self.arithmetic.multiply(result, earlier, lefts[later], other)

    def _scale(self, accumulator: cute.Tensor, factor: str) -> None:
        for t in _TOKENS:
            subtiles.assign(
                accumulator, t, self._scaled(subtiles.elements(accumulator, t), factor, t)
            )

    def _scaled(self, values: list[Float32], factor: str, subtile: int) -> list[Float32]:
        return subtiles.times(values, subtiles.by_column(self._vector(factor), subtile))

    def _vector(self, name: str) -> Int32:
        return self.record + ChunkRecord.VECTORS + ChunkRecord.vector(name)
