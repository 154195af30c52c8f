"""Hopper's asynchronous matrix products of a warpgroup, 64 rows at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cutlass import AddressSpace, BFloat16, Float8E4M3FN, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from .memory import registers
from .scalar import lane_index, ptx, select
from .shared_memory import PANEL_COLUMNS, PANEL_ROW_BYTES, panel_count
from .tile import PRODUCT_STEP, Tile, Transposed, by_step

ROWS = 64
_FP8_STEP = 32  # of the summed index
_MINUS_HALVES = 0xBF00BF00 - 2**32  # two bf16


class Subtrahend(NamedTuple):
    """For each column of a result, the sum of one half of its eight bf16 in shared memory."""

    address: Int32
    half: int


def multiply(
    result: cute.Tensor,
    left: Tile | Transposed | cute.Tensor,
    right: Tile | Transposed,
    depth: int,
    *,
    accumulate: bool = False,
    less: Subtrahend | None = None,
) -> None:
    """Start `result (+)= left @ right.T - less` over `depth` terms, as one group for `wait`."""
    columns, steps = 2 * cute.size(result), -(-depth // PRODUCT_STEP)
    atom = _atom(left, right, columns)
    if isinstance(left, Tile | Transposed):
        a = atom.make_fragment_A(by_step(left, ROWS, steps))
    else:
        a = cute.make_tensor(left.iterator, cute.make_layout(((2, 2, 2), 1, steps)))
    # The DSL describes a transposed operand in whole panels, of which a product may read less.
    described = panel_count(columns) * PANEL_COLUMNS if isinstance(right, Transposed) else columns
    b = _atom(left, right, described).make_fragment_B(by_step(right, described, steps))
    c = cute.make_tensor(result.iterator, cute.make_layout(((2, 2, columns // 8), 1, 1)))
    chooser = None if less is None else _chooser(less)
    warpgroup.fence()
    for step in range(steps):
        atom.set(warpgroup.Field.ACCUMULATE, accumulate or step > 0)
        cute.gemm(atom, c, a[None, None, step], b[None, None, step], c)
    if less is not None:
        # The second eight terms read the same bytes again.
        layout = ((8, columns // 8), (8, 2)), ((8, 64), (1, 0))
        _unswizzled_step(result, chooser, less.address, layout, OperandMajorMode.K, True)
    warpgroup.commit_group()


def multiply_fp8(result: cute.Tensor, left: Tile | cute.Tensor, right: Tile, depth: int) -> None:
    """Start `result = left @ right.T` in e4m3. A left operand in registers is words.

    Its sums keep only about 14 bits, so a long one must be added up outside.
    """
    columns, steps, in_shared = (
        2 * cute.size(result),
        -(-depth // _FP8_STEP),
        isinstance(left, Tile),
    )
    source = warpgroup.OperandSource.SMEM if in_shared else warpgroup.OperandSource.RMEM
    types, majors = (Float8E4M3FN, Float8E4M3FN, Float32), [OperandMajorMode.K] * 2
    atom = cute.make_mma_atom(
        warpgroup.MmaF8Op(*types, (ROWS, columns, _FP8_STEP), source, *majors)
    )
    if in_shared:
        a = atom.make_fragment_A(_by_fp8_step(left, ROWS, steps))
    else:
        start = cute.recast_tensor(left, Float8E4M3FN).iterator
        a = cute.make_tensor(start, cute.make_layout(((4, 2, 2), 1, steps)))
    b = atom.make_fragment_B(_by_fp8_step(right, columns, steps))
    c = cute.make_tensor(result.iterator, cute.make_layout(((2, 2, columns // 8), 1, 1)))
    warpgroup.fence()
    for step in range(steps):
        atom.set(warpgroup.Field.ACCUMULATE, step > 0)
        cute.gemm(atom, c, a[None, None, step], b[None, None, step], c)
    warpgroup.commit_group()


def _by_fp8_step(tile: Tile, extent: int, steps: int) -> cute.Tensor:
    in_panel = PANEL_ROW_BYTES // _FP8_STEP
    layout = cute.make_layout(
        ((extent, _FP8_STEP), 1, (in_panel, -(-steps // in_panel))),
        stride=((PANEL_ROW_BYTES, 1), 0, (_FP8_STEP, tile.rows * PANEL_ROW_BYTES)),
    )
    return cute.make_tensor(replace(tile, dtype=Float8E4M3FN).pointer(), layout)


class SquareTerm(NamedTuple):
    """A product of 16 x 16 squares. Those of a fragment are numbered from its left."""

    result: int
    left: int
    right: Int32  # the address of four contiguous 8 x 8 quarters, going down first


def multiply_squares(
    result: cute.Tensor,
    left: cute.Tensor,
    terms: Sequence[SquareTerm],
    *,
    transposed: bool,
) -> None:
    """`multiply` by a right operand of which only some squares are not 0.

    It cannot add to a wider product's result: ptxas would then wait after every wgmma.
    """
    down, across = (8, 64), (1, 128)
    layout = ((8, 2), (8, 2)), (across, down) if transposed else (down, across)
    major, touched = OperandMajorMode.MN if transposed else OperandMajorMode.K, set()
    warpgroup.fence()
    for term in terms:
        c, a = (
            cute.make_tensor(tensor.iterator + 8 * square, cute.make_layout(8))
            for tensor, square in ((result, term.result), (left, term.left))
        )
        _unswizzled_step(c, a, term.right, layout, major, term.result in touched)
        touched.add(term.result)
    warpgroup.commit_group()


def add_runs_of_squares(terms: Sequence[tuple[cute.Tensor, cute.Tensor, Int32]]) -> None:
    """Start adding to each result one square times a row of squares, as in a `SquareTerm`."""
    warpgroup.fence()
    for result, left, first in terms:
        layout = _run_of_squares(2 * cute.size(result))
        _unswizzled_step(result, left, first, layout, OperandMajorMode.MN, True)
    warpgroup.commit_group()


class SquareRuns(NamedTuple):
    """An operand that has, for every 16 terms, a row of squares as in a `SquareTerm`."""

    address: Int32
    pitch: int  # bytes from one row to the next


def multiply_runs(
    result: cute.Tensor, left: Tile | SquareRuns, right: SquareRuns, depth: int, dtype: Any
) -> None:
    """`multiply` in which the terms run down the squares."""
    columns, steps, is_tile = 2 * cute.size(result), depth // PRODUCT_STEP, isinstance(left, Tile)
    majors = (OperandMajorMode.K if is_tile else OperandMajorMode.MN, OperandMajorMode.MN)
    size, source = (ROWS, columns, PRODUCT_STEP), warpgroup.OperandSource.SMEM
    atom = cute.make_mma_atom(warpgroup.MmaF16BF16Op(dtype, Float32, size, source, *majors))

    def stored(operand: Tile | SquareRuns, extent: int) -> cute.Tensor:
        if isinstance(operand, Tile):
            return by_step(operand, extent, steps)
        shape, stride = _run_of_squares(extent)
        layout = cute.make_layout((shape, 1, steps), stride=(stride, 0, operand.pitch // 2))
        return cute.make_tensor(_unswizzled(operand.address, dtype), layout)

    a, b = atom.make_fragment_A(stored(left, ROWS)), atom.make_fragment_B(stored(right, columns))
    c = cute.make_tensor(result.iterator, cute.make_layout(((2, 2, columns // 8), 1, 1)))
    warpgroup.fence()
    for step in range(steps):
        atom.set(warpgroup.Field.ACCUMULATE, step > 0)
        cute.gemm(atom, c, a[None, None, step], b[None, None, step], c)
    warpgroup.commit_group()


def _run_of_squares(extent: int) -> tuple[Any, Any]:
    return ((8, extent // 8), (8, 2)), ((1, 128), (8, 64))


def _unswizzled(address: Int32, dtype: Any) -> cute.Pointer:
    plain = cute.make_swizzle(0, 4, 3)
    return cute.make_ptr(dtype, address, AddressSpace.smem, assumed_align=16, swizzle_=plain)


def wait(*, pending: int = 0) -> None:
    """Wait until at most this many of the latest products are still running."""
    warpgroup.wait_group(pending)


def _chooser(less: Subtrahend) -> cute.Tensor:
    """A left operand with -1/2 in the wanted half of each eight terms."""
    # Made from the address, or ptxas would keep it in registers all through the caller's loop.
    zero = ptx("shr.u32 {$w0}, {$r0}, 24;", less.address, results=(Int32,))
    word = select((lane_index() >> 1) & 1 == less.half, Int32(_MINUS_HALVES), zero)
    return cute.recast_tensor(registers(4, Int32, word), BFloat16)


def _unswizzled_step(
    result: cute.Tensor,
    left: cute.Tensor,
    right: Int32,
    layout: tuple[Any, Any],
    major: OperandMajorMode,
    accumulate: bool,
) -> None:
    """`layout` is the shape and the strides of the right operand, by column and by term."""
    dtype, columns = left.element_type, 2 * cute.size(result)
    size, source = (ROWS, columns, PRODUCT_STEP), warpgroup.OperandSource.RMEM
    op = warpgroup.MmaF16BF16Op(dtype, Float32, size, source, OperandMajorMode.K, major)
    atom = cute.make_mma_atom(op)
    start = _unswizzled(right, dtype)
    stored = cute.make_tensor(start, cute.make_layout((layout[0], 1, 1), stride=(layout[1], 0, 0)))
    a = cute.make_tensor(left.iterator, cute.make_layout(((2, 2, 2), 1)))
    c = cute.make_tensor(result.iterator, cute.make_layout(((2, 2, columns // 8), 1, 1)))
    atom.set(warpgroup.Field.ACCUMULATE, accumulate)
    cute.gemm(atom, c, a, atom.make_fragment_B(stored)[None, None, 0], c)


def _atom(left: Any, right: Tile | Transposed, columns: int) -> cute.MmaAtom:
    def major(operand: Any) -> OperandMajorMode:
        return OperandMajorMode.MN if isinstance(operand, Transposed) else OperandMajorMode.K

    in_shared = isinstance(left, Tile | Transposed)
    source = warpgroup.OperandSource.SMEM if in_shared else warpgroup.OperandSource.RMEM
    dtype = (right.tile if isinstance(right, Transposed) else right).dtype
    shape = (ROWS, columns, PRODUCT_STEP)
    op = warpgroup.MmaF16BF16Op(dtype, Float32, shape, source, major(left), major(right))
    return cute.make_mma_atom(op)
