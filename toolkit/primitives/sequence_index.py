"""The small kernel that starts every call: it resets the scheduler and indexes packed sequences.

It clamps `cu_seqlens` and makes it non-decreasing, so later kernels can trust what they read.
"""

import operator
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from . import scan
from .memory import store, store_if
from .scalar import clamp, larger, select, thread_index
from .sequence_table import Padding, SequenceTable
from .sequences import KEYS, QUERIES, Sequences


def index_sequences(
    cu_seqlens: tuple[Any, Any],
    sequences: Sequences,
    stream: Any,
    *,
    release_early: bool = False,
    padding: Padding | None = None,
) -> None:
    padding = padding or Padding(Int32(1), Int32(1))
    _index_kernel(*cu_seqlens, sequences, padding, release_early).launch(
        grid=1,
        block=scan.THREADS if sequences.packed else 32,
        smem=scan.SHARED_BYTES,
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def _index_kernel(
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    sequences: Sequences,
    padding: Padding,
    release_early: Constexpr[bool],
) -> None:
    if cutlass.const_expr(release_early):
        cute.arch.griddepcontrol_launch_dependents()
    if thread_index() == 0:
        store(sequences.table + SequenceTable.COUNTER, [Int32(0)])
    if cutlass.const_expr(sequences.packed):
        q_bounds = _Bounds(cu_seqlens_q, sequences.rows[QUERIES], padding)
        k_bounds = _Bounds(cu_seqlens_k, sequences.rows[KEYS], padding)
        q_totals = (q_bounds.start(), Int32(0))
        k_totals = (k_bounds.start(), Int32(0))
        for first in range(0, sequences.count + 1, scan.THREADS):
            number = first + thread_index()
            q_start, q_totals = _starts(sequences, QUERIES, q_bounds.end(number), q_totals)
            k_start, k_totals = _starts(sequences, KEYS, k_bounds.end(number), k_totals)
            row = sequences.table + SequenceTable.row(Int64(number))
            boundary = [q_start[0], k_start[0], q_start[1], k_start[1]]
            store_if(number <= sequences.count, row, boundary)


Pair = tuple[Int32, Int32]


class _Bounds(NamedTuple):
    cu_seqlens: cute.Tensor
    rows: Int32
    padding: Padding

    def start(self) -> Int32:
        return select(self.padding.before != 0, Int32(0), clamp(self.cu_seqlens[0], 0, self.rows))

    def end(self, number: Int32) -> Int32:
        given = self.cu_seqlens.shape[0]
        listed = clamp(self.cu_seqlens[clamp(number, 0, given - 1)], 0, self.rows)
        return select((number < given) | (self.padding.after == 0), listed, self.rows)


def _starts(sequences: Sequences, side: int, end: Int32, totals: Pair) -> tuple[Pair, Pair]:
    """The first row and tile of this thread's sequence, and those of the next round's first one."""
    start, all_rows = scan.exclusive(end, totals[0], larger)
    tiles = sequences.tiles_in(side, larger(end - start, 0))
    first_tile, all_tiles = scan.exclusive(tiles, totals[1], operator.add)
    return (start, first_tile), (all_rows, all_tiles)
