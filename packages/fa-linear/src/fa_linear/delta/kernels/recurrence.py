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
from fa_linear.delta.kernels import squares
from fa_linear.delta.kernels.lanes import copy_if, load_or_zero
from fa_linear.delta.kernels.layouts import (
    CHUNK,
    CHUNK_SQUARES,
    SIDE,
    SLICE_ROW_BYTES,
    SQUARE_BYTES,
    Record,
    triangle_offset,
)
from fa_linear.delta.kernels.squares import Arithmetic, Stored, Words, square_of

_TOKENS = range(CHUNK_SQUARES)

Factors = list[list[Float32]]  # for each element of each square of tokens


def value_column(half: int) -> Int32:
    """Which of the warp's value columns a row of its fragment stands for.

    In this order, a thread's share of a token is 8 contiguous bytes.
    """
    row = fragment.own_row(0)
    return 4 * (row >> 1) + 2 * half + (row & 1)


@dataclass(frozen=True)
class Slice:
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
            row = SIDE * t + (lane >> 1)
            source = self.address + Int64(row) * self.pitch + Int64(16 * (lane & 1))
            size = select(row < self.length, Int32(16), 0)
            copy_if(target + t * SQUARE_BYTES + 16 * lane, source, None, size)

    def store(self, square: int, words: Words) -> None:
        for side in range(2):
            pair = [squares.transposed_quarter(word) for word in words[2 * side : 2 * side + 2]]
            octet = 2 * square + side
            store_if(self._has(octet), self._own(octet), pair)

    def _has(self, octet: int) -> Boolean:
        return self.length - fragment.own_row(0) > 8 * octet

    def _own(self, octet: int) -> Int64:
        first = (
            self.address + Int64(fragment.own_row(0)) * self.pitch + Int64(8 * (lane_index() & 3))
        )
        return first + 8 * octet * self.pitch


def operands(fetched: cute.Tensor | Words) -> list[Words]:
    return [[squares.transposed_quarter(fetched[4 * t + i]) for i in range(4)] for t in _TOKENS]


def staged_operands(staged: Int32) -> list[Words]:
    own = staged + 8 * lane_index()
    octets = (load(own + 8 * octet * SLICE_ROW_BYTES, Int32, 2) for octet in range(CHUNK // 8))
    return operands([word for words in octets for word in words])


@dataclass(frozen=True)
class Step:
    """A chunk in shared memory, and the state that it acts on."""

    arithmetic: Arithmetic
    state: cute.Tensor
    k: Tile
    q: Tile
    record: Int32

    def project(self, tiles: list[Tile], checkpoint: Int64 | None) -> list[cute.Tensor]:
        """The state's product with each token of each tile."""
        results = [fragment.accumulator(CHUNK, 0.0) for _ in tiles]
        for term in range(cute.size(self.state) // 8):
            self._limit_loads_ahead()
            state = self.arithmetic.narrow(squares.elements(self.state, term))
            if checkpoint is not None:
                squares.store_square(checkpoint + term * SQUARE_BYTES, state)
            for result, tile in zip(results, tiles, strict=True):
                for t in _TOKENS:
                    tokens = squares.right_transposed(square_of(tile, t, term))
                    self.arithmetic.multiply(result, t, state, tokens)
        return results

    def project_again(self, tile: Tile) -> cute.Tensor:
        """Adding 0 stops ptxas from keeping the rounded state since the first projection."""
        same = registers(cute.size(self.state), Float32)
        for i in range(cute.size(same)):
            same[i] = ptx("add.rn.f32 {$w0}, {$r0}, 0f00000000;", self.state[i], results=(Float32,))
        return replace(self, state=same).project([tile], None)[0]

    def errors(self, values: list[Words], recalled: cute.Tensor) -> cute.Tensor:
        """How far each value is from what the state just before its token recalls."""
        residuals = []
        for t in _TOKENS:
            held = self._scaled(squares.elements(recalled, t), "read", t)
            pairs = zip(self.arithmetic.widen(values[t]), held, strict=True)
            residuals.append(self.arithmetic.narrow([value - other for value, other in pairs]))
        errors = fragment.accumulator(CHUNK, 0.0)
        self._to_later(errors, residuals, Record.INVERSE)
        return errors

    def output(self, queried: cute.Tensor, errors: list[Words]) -> list[Words]:
        self._scale(queried, "query")
        self._to_later(queried, errors, Record.SCORES)
        return self.rounded(queried)

    def value_gradients(self, dout: list[Words], recalled: cute.Tensor) -> cute.Tensor:
        """Here the state is the gradient of the state after the chunk."""
        self._scale(recalled, "write")
        self._to_earlier(recalled, dout, Record.SCORES)
        dv = fragment.accumulator(CHUNK, 0.0)
        self._to_earlier(dv, self.rounded(recalled), Record.INVERSE)
        return dv

    def decay(self) -> None:
        (gate,) = load(self._vector("gate") + 4 * (CHUNK - 1), Float32)
        fragment.scale_rows(self.state, 2 * [exp2(gate)])

    def factors(self, name: str) -> Factors:
        return [squares.by_column(self._vector(name), t) for t in _TOKENS]

    def weights(self, values: Iterable[list[Float32]], factors: Factors) -> list[Words]:
        return [self.arithmetic.narrow(square) for square in map(squares.times, values, factors)]

    def add(self, weights: list[Words], tile: Tile) -> None:
        """Add the tile's tokens to the state."""
        for t in _TOKENS:
            for square in range(cute.size(self.state) // 8):
                if square % 8 == 0:
                    self._limit_loads_ahead()
                tokens = squares.right(square_of(tile, t, square))
                self.arithmetic.multiply(self.state, square, weights[t], tokens)

    def rounded(self, accumulator: cute.Tensor) -> list[Words]:
        return [self.arithmetic.narrow(squares.elements(accumulator, t)) for t in _TOKENS]

    def _limit_loads_ahead(self) -> None:
        """Beside the widest state, ptxas would load operands so early that it has to spill."""
        if cute.size(self.state) > 64:
            cute.arch.sync_warp()

    def _to_later(self, result: cute.Tensor, lefts: list[Words], triangle: int) -> None:
        for earlier in _TOKENS:
            self._limit_loads_ahead()
            for later in _TOKENS[earlier:]:
                square = Stored(self.record + triangle + triangle_offset(earlier, later))
                self.arithmetic.multiply(result, later, lefts[earlier], squares.right(square))

    def _to_earlier(self, result: cute.Tensor, lefts: list[Words], triangle: int) -> None:
        for later in reversed(_TOKENS):
            self._limit_loads_ahead()
            for earlier in _TOKENS[: later + 1]:
                square = Stored(self.record + triangle + triangle_offset(earlier, later))
                other = squares.right_transposed(square)
                self.arithmetic.multiply(result, earlier, lefts[later], other)

    def _scale(self, accumulator: cute.Tensor, factor: str) -> None:
        for t in _TOKENS:
            squares.assign(
                accumulator, t, self._scaled(squares.elements(accumulator, t), factor, t)
            )

    def _scaled(self, values: list[Float32], factor: str, square: int) -> list[Float32]:
        return squares.times(values, squares.by_column(self._vector(factor), square))

    def _vector(self, name: str) -> Int32:
        return self.record + Record.VECTORS + Record.vector(name)
