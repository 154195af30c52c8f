"""Hopper's asynchronous matrix products of a warpgroup, 64 rows at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from fa_core.device.tile import PRODUCT_STEP, Tile, Transposed, by_step
from fa_core.kernels.shared_memory import PANEL_COLUMNS, panel_count

ROWS = 64


def multiply(
    result: cute.Tensor,
    left: Tile | Transposed | cute.Tensor,
    right: Tile | Transposed,
    depth: int,
    *,
    accumulate: bool = False,
) -> None:
    """Start `result (+)= left @ right.T` over `depth` terms, as one group for `wait`."""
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
    warpgroup.fence()
    for step in range(steps):
        atom.set(warpgroup.Field.ACCUMULATE, accumulate or step > 0)
        cute.gemm(atom, c, a[None, None, step], b[None, None, step], c)
    warpgroup.commit_group()


class SquareTerm(NamedTuple):
    """A product of 16 x 16 squares. Those of a strip are numbered from its left."""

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
    dtype, side = left.element_type, PRODUCT_STEP
    major = OperandMajorMode.MN if transposed else OperandMajorMode.K
    source = warpgroup.OperandSource.RMEM
    op = warpgroup.MmaF16BF16Op(dtype, Float32, (ROWS, side, side), source, OperandMajorMode.K, major)
    atom = cute.make_mma_atom(op)
    down, across = (8, 64), (1, 128)
    layout = cute.make_layout(
        (((8, 2), (8, 2)), 1, 1), stride=((across, down) if transposed else (down, across), 0, 0)
    )
    touched = set()
    warpgroup.fence()
    for term in terms:
        a = cute.make_tensor(left.iterator + 8 * term.left, cute.make_layout(((2, 2, 2), 1)))
        start = cute.make_ptr(
            dtype, term.right, cute.AddressSpace.smem, assumed_align=128, swizzle_=cute.make_swizzle(0, 4, 3)
        )
        b = atom.make_fragment_B(cute.make_tensor(start, layout))[None, None, 0]
        c = cute.make_tensor(result.iterator + 8 * term.result, cute.make_layout(((2, 2, 2), 1, 1)))
        atom.set(warpgroup.Field.ACCUMULATE, term.result in touched)
        cute.gemm(atom, c, a, b, c)
        touched.add(term.result)
    warpgroup.commit_group()


def wait(*, pending: int = 0) -> None:
    """Wait until at most this many of the latest products are still running."""
    warpgroup.wait_group(pending)


def _atom(left: Any, right: Tile | Transposed, columns: int) -> cute.MmaAtom:
    def major(operand: Any) -> OperandMajorMode:
        return OperandMajorMode.MN if isinstance(operand, Transposed) else OperandMajorMode.K

    in_shared = isinstance(left, Tile | Transposed)
    source = warpgroup.OperandSource.SMEM if in_shared else warpgroup.OperandSource.RMEM
    dtype = (right.tile if isinstance(right, Transposed) else right).dtype
    shape = (ROWS, columns, PRODUCT_STEP)
    op = warpgroup.MmaF16BF16Op(dtype, Float32, shape, source, major(left), major(right))
    return cute.make_mma_atom(op)
