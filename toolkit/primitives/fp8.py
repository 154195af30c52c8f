"""e4m3 values: converting them, and multiplying them on 16-bit tensor cores.

Memory that holds them is described as 16-bit pairs, so every copy serves both widths.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cutlass import BFloat16, Float32, Int32, Int64, cute

from . import fragment
from .memory import load, registers, store
from .scalar import lane_index, ptx, select
from .tile import Tile

_LARGEST = 448.0
_SMALLEST_NORMAL = 2.0**-6
_NAN = 0x7F


def permute(low: Int32, high: Int32, selector: Int32 | int) -> Int32:
    """Four of these eight bytes, each named by a hex digit."""
    code = "prmt.b32 {$w0}, {$r0}, {$r1}, {$r2};"
    return ptx(code, low, high, Int32(selector), results=(Int32,))


def widen(word: Int32, dtype: Any, native: bool) -> list[Int32]:
    """Four values, exactly, as two pairs of `dtype`. The `native` conversion came with SM89."""
    if native:
        code = "{ .reg .b16 low, high; mov.b32 {low, high}, {$r0}; "
        code += "cvt.rn.f16x2.e4m3x2 {$w0}, low; cvt.rn.f16x2.e4m3x2 {$w1}, high; }"
        pairs = list(ptx(code, word, results=(Int32, Int32)))
    else:
        pairs = [_high_bytes_to_fp16(permute(word, Int32(0), s)) for s in (0x1404, 0x3424)]
    return list(map(_to_bf16, pairs)) if dtype is BFloat16 else pairs


def encode(value: Float32) -> Int32:
    """The nearest value's byte, saturated, on any GPU."""
    size = cute.arch.fmin(cute.math.absf(value), _LARGEST)
    bits = _bits(size)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = _bits(size + 2.0**14) & 15  # the last place of that sum is the smallest value
    code = select(size < _SMALLEST_NORMAL, subnormal, normal)
    is_nan = (_bits(value) & 0x7FFFFFFF) > 0x7F800000
    return select(is_nan, Int32(_NAN), code | ((_bits(value) >> 24) & 0x80))


def narrow(scores: cute.Tensor, words: cute.Tensor) -> None:
    """Round a fragment into the left operand of an FP8 product. This needs SM89.

    No value changes lanes, so each 16 columns are summed in the order of `transpose_blocks`.
    """
    code = "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, {$r1}, {$r0}; "
    code += "cvt.rn.satfinite.e4m3x2.f32 high, {$r3}, {$r2}; mov.b32 {$w0}, {low, high}; }"
    for i in range(cute.size(words)):
        first = 8 * (i >> 1) + 2 * (i & 1)
        words[i] = ptx(code, *(scores[first + j] for j in (0, 1, 4, 5)), results=(Int32,))


def transpose_blocks(source: Tile, target: Tile, places: list[tuple[Int32, Int32]]) -> None:
    """Move some blocks of 32 rows by 16 columns, each named by both numbers. This needs stmatrix.

    Of each 16 rows, place `4 * c + i` gets row `2 * c + (0, 1, 8, 9)[i]`.
    """
    lane = lane_index()
    loaded = [
        source.from_column(8 * chunk).load_matrices(32 * block + lane, 4, transposed=True)
        for block, chunk in places
    ]
    # Half of a matrix takes even columns and half odd ones, so that its rows meet in no bank.
    selector = select(lane < 16, Int32(0x6420), 0x7531)
    row = 2 * (lane & 7) + (((lane >> 3) ^ (lane >> 2)) & 1)
    code = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{$r0}], {{$r1}, {$r2}, {$r3}, {$r4}};"
    for (block, chunk), words in zip(places, loaded, strict=True):
        turned = (
            permute(words[i], words[i + 1], selector ^ x) for i in (0, 2) for x in (0, 0x1111)
        )
        ptx(code, target.view(row=16 * chunk).chunk(row, 2 * block + (lane >> 4)), *turned)


def widen_chunk(source: Tile, target: Tile, rows: list[Int32], chunk: Int32, flip: Int32) -> None:
    """Convert 16 columns of this thread's rows, after `flip` has toggled bits. This needs SM89."""
    loaded = [load(source.from_column(8 * chunk).chunk(row), Int32, 4) for row in rows]
    for row, words in zip(rows, loaded, strict=True):
        for half in range(2):
            pairs = [
                x for word in words[2 * half :][:2] for x in widen(word ^ flip, target.dtype, True)
            ]
            store(target.from_column(16 * chunk).chunk(row, half), pairs)


@dataclass(frozen=True)
class WideningTile(Tile):
    """A right operand of `mma.multiply`, whose values become `dtype` as they are read.

    A thread reads four neighbouring columns of each 16, where the product expects two pairs. So
    the left operand comes from `gather_rows`, or if this one is transposed, the result needs
    `restore_columns`.
    """

    native: bool = True

    def from_column(self, column: Int32 | int) -> "WideningTile":
        return replace(self, first_chunk=self.first_chunk + (column >> 4))

    def load_block(self, *, down_first: bool, transposed: bool = False) -> list[Int32]:
        assert down_first == transposed
        words = self.load_matrices(lane_index() & 15, 2, transposed=transposed)
        if transposed:
            words = [permute(word, word, 0x3120) for word in words]
        (a, b), (c, d) = (widen(word, self.dtype, self.native) for word in words)
        return [a, c, b, d] if transposed else [a, b, c, d]


def gather_rows(
    start: Callable[[int], Int64], dim: int, dtype: Any, is_fp8: bool, native: bool
) -> cute.Tensor:
    """As `fragment.gather_rows`, for a product with a `WideningTile`."""
    pairs, size = registers(dim // 4, Int32), 1 if is_fp8 else 2
    for half in range(2):
        own = start(half) + Int64(4 * size * (lane_index() & 3))
        for block in range(dim // 16):
            words = load(own + 16 * size * block, Int32, size)
            for i, pair in enumerate(widen(words[0], dtype, native) if is_fp8 else words):
                pairs[4 * block + 2 * i + half] = pair
    return cute.recast_tensor(pairs, dtype)


def restore_columns(result: cute.Tensor) -> None:
    """After products with a transposed `WideningTile`."""
    lane = lane_index()
    for half in range(2):
        elements = fragment.row_elements(result, half)
        for block in (elements[i : i + 4] for i in range(0, len(elements), 4)):
            own = [result[block[i]] for i in (0, 2, 1, 3)]
            for i, element in enumerate(block):
                source = (lane & ~3) + (i & 2) + ((lane >> 1) & 1)
                low, high = (cute.arch.shuffle_sync(own[j + (i & 1)], source) for j in (0, 2))
                result[element] = select((lane & 1) == 0, Float32(low), high)


def _high_bytes_to_fp16(word: Int32) -> Int32:
    sizes = (word >> 1) & 0x3F803F80
    nans = (sizes + 0x00800080) & 0x40004000
    small = sizes | nans | (word & (0x80008000 - 2**32))  # by 2 ** 8, the difference of the biases
    code = "{ .reg .b32 by; mov.b32 by, 0x5C005C00; mul.rn.f16x2 {$w0}, {$r0}, by; }"
    return ptx(code, small, results=(Int32,))


def _to_bf16(pair: Int32) -> Int32:
    code = "{ .reg .b16 low, high; .reg .b32 a, b; mov.b32 {low, high}, {$r0}; "
    code += "cvt.f32.f16 a, low; cvt.f32.f16 b, high; prmt.b32 {$w0}, a, b, 0x7632; }"
    return ptx(code, pair, results=(Int32,))


def _bits(value: Float32) -> Int32:
    return ptx("mov.b32 {$w0}, {$r0};", value, results=(Int32,))
