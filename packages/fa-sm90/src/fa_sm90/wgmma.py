"""Asynchronous matrix products of a warpgroup, 64 rows at a time."""

from typing import Any

from cutlass import Float32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from fa_core.device.tile import Tile, Transposed
from fa_core.kernels.shared_memory import PANEL_COLUMNS, panel_count

ROWS = 64
_STEP = 16  # of the summed index, in one instruction


def multiply(
    result: cute.Tensor,
    left: Tile | Transposed | cute.Tensor,
    right: Tile | Transposed,
    depth: int,
    *,
    accumulate: bool = False,
) -> None:
    """Start `result (+)= left @ right.T` over `depth` terms, as one group for `wait`."""
    columns, steps = 2 * cute.size(result), -(-depth // _STEP)
    atom = _atom(left, right, columns)
    if isinstance(left, Tile | Transposed):
        a = atom.make_fragment_A(_by_step(left, ROWS, steps))
    else:
        a = cute.make_tensor(left.iterator, cute.make_layout(((2, 2, 2), 1, steps)))
    # The DSL describes a transposed operand in whole panels, of which a product may read less.
    described = panel_count(columns) * PANEL_COLUMNS if isinstance(right, Transposed) else columns
    b = _atom(left, right, described).make_fragment_B(_by_step(right, described, steps))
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
    shape = (ROWS, columns, _STEP)
    op = warpgroup.MmaF16BF16Op(dtype, Float32, shape, source, major(left), major(right))
    return cute.make_mma_atom(op)


def _by_step(operand: Tile | Transposed, extent: int, steps: int) -> cute.Tensor:
    """View an operand as ((kept index, summed index), 1, step)."""
    tile = operand.tile if isinstance(operand, Transposed) else operand
    panel = tile.rows * PANEL_COLUMNS
    if isinstance(operand, Transposed):
        layout = cute.make_layout(
            (((PANEL_COLUMNS, extent // PANEL_COLUMNS), _STEP), 1, steps),
            stride=(((1, panel), PANEL_COLUMNS), 0, _STEP * PANEL_COLUMNS),
        )
    else:
        layout = cute.make_layout(
            ((extent, _STEP), 1, (PANEL_COLUMNS // _STEP, panel_count(steps * _STEP))),
            stride=((PANEL_COLUMNS, 1), 0, (_STEP, panel)),
        )
    return cute.make_tensor(tile.pointer(), layout)
