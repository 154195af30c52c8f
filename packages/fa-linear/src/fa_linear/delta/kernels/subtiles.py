"""Products of 16 x 16 subtiles, the grain at which causal matrices skip their empty half.

In registers a subtile is four words a thread. Subtile `i` of a fragment is the eight elements from
`8 * i` on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import BFloat16, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives import fragment
from fa_linear._toolkit.primitives.memory import load, registers, store
from fa_linear._toolkit.primitives.scalar import lane_index, ptx
from fa_linear._toolkit.primitives.tile import Tile
from fa_linear.delta.kernels.layouts import SUBTILE, SUBTILE_BYTES

Words = list[Int32]

QUARTER_BYTES = 128


@dataclass(frozen=True)
class SharedSubtile:
    """A subtile in shared memory: four contiguous 8 x 8 quarters, going down first."""

    address: Int32

    def load_block(self, *, down_first: bool, transposed: bool = False) -> Words:
        lane = lane_index()
        row = lane if down_first else (lane & 7) + 2 * (lane & 8) + ((lane & 16) >> 1)
        code = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if transposed else ''}.shared.b16 "
        code += "{{$w0}, {$w1}, {$w2}, {$w3}}, [{$r0}];"
        return list(ptx(code, self.address + 16 * row, results=(Int32,) * 4))


def subtile_of(tile: Tile, row: Int32 | int, column: Int32 | int) -> Tile:
    return tile.view(row=SUBTILE * row).from_column(SUBTILE * column)


def left(subtile: Tile | SharedSubtile) -> Words:
    return subtile.load_block(down_first=True)


def left_transposed(subtile: Tile | SharedSubtile) -> Words:
    return subtile.load_block(down_first=False, transposed=True)


def right(subtile: Tile | SharedSubtile) -> Words:
    return subtile.load_block(down_first=True, transposed=True)


def right_transposed(subtile: Tile | SharedSubtile) -> Words:
    return subtile.load_block(down_first=False)


def as_right(left: Words) -> Words:
    """The transpose of a left operand, as a right operand."""
    return [left[i] for i in (0, 2, 1, 3)]


def store_subtile(address: Int32 | Int64, words: Words) -> None:
    """Write a left operand as `SharedSubtile` reads it."""
    own = address + type(address)(4 * lane_index())
    for quarter, word in enumerate(words):
        store(own + quarter * QUARTER_BYTES, [word])


def store_subtiles(address: Int32 | Int64, operand: list[Words]) -> None:
    for index, words in enumerate(operand):
        store_subtile(address + index * SUBTILE_BYTES, words)


def transposed_quarter(word: Int32) -> Int32:
    return ptx("movmatrix.sync.aligned.m8n8.trans.b16 {$w0}, {$r0};", word, results=(Int32,))


def by_column(vector: Int32, subtile: Int32 | int) -> list[Float32]:
    """For each of this thread's elements of a subtile, its column's float in shared memory."""
    own = vector + 4 * (SUBTILE * subtile + fragment.own_column())
    return [value for ahead in (0, 32) for value in 2 * load(own + ahead, Float32, 2)]


def by_row(vector: Int32, subtile: Int32 | int) -> list[Float32]:
    """The floats of this thread's two rows."""
    return [
        load(vector + 4 * (SUBTILE * subtile + fragment.own_row(h)), Float32)[0] for h in range(2)
    ]


def elements(accumulator: cute.Tensor, subtile: int) -> list[Float32]:
    return [accumulator[8 * subtile + i] for i in range(8)]


def assign(accumulator: cute.Tensor, subtile: int, values: Sequence[Float32]) -> None:
    for i, value in enumerate(values):
        accumulator[8 * subtile + i] = value


def times(values: Sequence[Float32], factors: Sequence[Float32]) -> list[Float32]:
    return [value * factor for value, factor in zip(values, factors, strict=True)]


@dataclass(frozen=True)
class SubtileMath:
    """What depends on the 16-bit type."""

    dtype: Any

    def multiply(self, accumulator: cute.Tensor, subtile: int, a: Words, b: Words) -> None:
        """Add the product of a left and a right operand to a subtile of a fragment.

        Two words of `b` are its first 8 columns.
        """
        code = (
            f"mma.sync.aligned.m16n8k16.row.col.f32.{self._name}.{self._name}.f32 "
            "{{$w0}, {$w1}, {$w2}, {$w3}}, {{$r0}, {$r1}, {$r2}, {$r3}}, {{$r4}, {$r5}}, "
            "{{$r6}, {$r7}, {$r8}, {$r9}};"
        )
        for half in range(len(b) // 2):
            places = range(8 * subtile + 4 * half, 8 * subtile + 4 * half + 4)
            operands = (*a, *b[2 * half : 2 * half + 2], *(accumulator[i] for i in places))
            for i, value in zip(places, ptx(code, *operands, results=(Float32,) * 4), strict=True):
                accumulator[i] = value

    def operand(self, left: Sequence[Words]) -> cute.Tensor:
        """Subtiles as the left operand of wgmma."""
        words = registers(4 * len(left), Int32)
        for i, word in enumerate(word for subtile in left for word in subtile):
            words[i] = word
        return cute.recast_tensor(words, self.dtype)

    def narrow(self, values: Sequence[Float32]) -> Words:
        rounded = registers(len(values), self.dtype)
        fragment.narrow(values, rounded)
        words = cute.recast_tensor(rounded, Int32)
        return [words[i] for i in range(cute.size(words))]

    def widen(self, words: Words) -> list[Float32]:
        if self.dtype is BFloat16:
            code = "shl.b32 {$w0}, {$r0}, 16; and.b32 {$w1}, {$r0}, 0xffff0000;"
        else:
            code = "{ .reg .b16 a, b; mov.b32 {a, b}, {$r0}; "
            code += "cvt.f32.f16 {$w0}, a; cvt.f32.f16 {$w1}, b; }"
        return [value for word in words for value in ptx(code, word, results=(Float32,) * 2)]

    def rounded_sums(self, a: Words, b: Words) -> Words:
        """Of 16-bit values, two at a time. In bf16 this needs Hopper."""
        return self._packed("add", a, b)

    def rounded_products(self, a: Words, b: Words) -> Words:
        return self._packed("mul", a, b)

    def _packed(self, operation: str, a: Words, b: Words) -> Words:
        code = f"{operation}.rn.{self._name}x2 {{$w0}}, {{$r0}}, {{$r1}};"
        return [ptx(code, x, y, results=(Int32,)) for x, y in zip(a, b, strict=True)]

    @property
    def _name(self) -> str:
        return "bf16" if self.dtype is BFloat16 else "f16"
