"""Matrix products of one warp, on the tensor cores of every GPU from SM80 on."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warp

from .memory import registers
from .tile import Tile, Transposed

_BLOCK = 16

Left: TypeAlias = Tile | Transposed | cute.Tensor


def multiply(
    results: Sequence[cute.Tensor],
    lefts: Sequence[Left],
    right: Tile | Transposed,
    depth: int,
    *,
    accumulate: bool = False,
) -> None:
    """`result (+)= left @ right.T` over `depth` terms, sharing the loads of `right`.

    `depth` and the results' columns are read in whole blocks of 16.
    """
    dtype = (right.tile if isinstance(right, Transposed) else right).dtype
    atom = cute.make_mma_atom(warp.MmaF16BF16Op(dtype, Float32, (16, 8, _BLOCK)))
    columns = 2 * cute.size(results[0])
    if not accumulate:
        for result in results:
            result.fill(0.0)
    for term in range(0, depth, _BLOCK):
        blocks = [left_block(left, term) for left in lefts]
        for column in range(0, columns, _BLOCK):
            halves = min(columns - column, _BLOCK) // 8
            b = _shaped(_right_block(right, column, term).iterator, ((2, 2), halves))
            for result, a in zip(results, blocks, strict=True):
                c = _shaped(result.iterator + column // 2, ((2, 2), 1, halves))
                cute.gemm(atom, c, a, b, c)


def in_registers(left: Tile | Transposed, depth: int) -> cute.Tensor:
    """A left operand, for many products."""
    blocks = [cute.recast_tensor(left_block(left, term), Int32) for term in range(0, depth, _BLOCK)]
    words = registers(4 * len(blocks), Int32)
    for i in range(cute.size(words)):
        words[i] = blocks[i // 4][i % 4]
    return cute.recast_tensor(words, (left.tile if isinstance(left, Transposed) else left).dtype)


def left_block(left: Left, term: int) -> cute.Tensor:
    """16 columns of a left operand, whose elements are in the order of a fragment's."""
    if isinstance(left, Transposed):
        start = _read(left.tile.view(row=term), down_first=False, transposed=True).iterator
    elif isinstance(left, Tile):
        start = _read(left.from_column(term), down_first=True).iterator
    else:
        start = left.iterator + term // 2
    return _shaped(start, ((2, 2, 2), 1))


def _right_block(right: Tile | Transposed, column: int, term: int) -> cute.Tensor:
    if isinstance(right, Transposed):
        block = right.tile.view(row=term).from_column(column)
        return _read(block, down_first=True, transposed=True)
    return _read(right.view(row=column).from_column(term), down_first=False)


def _read(tile: Tile, *, down_first: bool, transposed: bool = False) -> cute.Tensor:
    words = registers(4, Int32)
    for i, word in enumerate(tile.load_block(down_first=down_first, transposed=transposed)):
        words[i] = word
    return cute.recast_tensor(words, tile.dtype)


def _shaped(start: cute.Pointer, shape: Any) -> cute.Tensor:
    return cute.make_tensor(start, cute.make_layout(shape))
