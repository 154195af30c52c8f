"""Asynchronous matrix products of a warpgroup, 64 rows at a time."""

from typing import Any

from cutlass import Float32, cute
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
