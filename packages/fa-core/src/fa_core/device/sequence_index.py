"""The small kernel that starts every call: it resets the scheduler and indexes packed sequences.

It clamps `cu_seqlens` and makes it non-decreasing, so later kernels can trust what they read.
"""

import operator
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from fa_core.device.memory import load, shared_base, store, store_if
from fa_core.device.scalar import clamp, lane_index, larger, select, thread_index
from fa_core.device.sequences import KEYS, QUERIES, Sequences
from fa_core.kernels.workspace import SequenceTable

_WARPS = 16
_THREADS = 32 * _WARPS


def index_sequences(
    cu_seqlens: tuple[Any, Any], sequences: Sequences, stream: Any, *, release_early: bool = False
) -> None:
    _index_kernel(*cu_seqlens, sequences, release_early).launch(
        grid=1, block=_THREADS if sequences.packed else 32, smem=4 * _WARPS, stream=stream
    )


@cute.kernel
def _index_kernel(
    cu_seqlens_q: Any, cu_seqlens_k: Any, sequences: Sequences, release_early: Constexpr[bool]
) -> None:
    if cutlass.const_expr(release_early):
        cute.arch.griddepcontrol_launch_dependents()
    if thread_index() == 0:
        store(sequences.table + SequenceTable.COUNTER, [Int32(0)])
    if cutlass.const_expr(sequences.packed):
        q_totals = (Int32(0), Int32(0))
        k_totals = (Int32(0), Int32(0))
        for first in range(0, sequences.count + 1, _THREADS):
            number = first + thread_index()
            q_start, q_totals = _starts(sequences, QUERIES, cu_seqlens_q, number, q_totals)
            k_start, k_totals = _starts(sequences, KEYS, cu_seqlens_k, number, k_totals)
            row = sequences.table + SequenceTable.row(Int64(number))
            boundary = [q_start[0], k_start[0], q_start[1], k_start[1]]
            store_if(number <= sequences.count, row, boundary)


Pair = tuple[Int32, Int32]


def _starts(
    sequences: Sequences, side: int, cu_seqlens: cute.Tensor, number: Int32, totals: Pair
) -> tuple[Pair, Pair]:
    """The first row and tile of sequence `number`, and those of the next round's first one."""
    rows, given = sequences.rows[side], cu_seqlens.shape[0]
    end = select(number < given, clamp(cu_seqlens[clamp(number, 0, given - 1)], 0, rows), rows)
    start, all_rows = _scan(end, totals[0], larger)
    tiles = sequences.tiles_in(side, larger(end - start, 0))
    first_tile, all_tiles = _scan(tiles, totals[1], operator.add)
    return (start, first_tile), (all_rows, all_tiles)


def _scan(value: Int32, carry: Int32, combine: Callable[[Int32, Int32], Int32]) -> Pair:
    """Exclusive scan and total over the block, for an operation whose identity is 0."""
    lane, warp = lane_index(), thread_index() >> 5

    def from_lower_lane(own: Int32, distance: int) -> Int32:
        lower = Int32(cute.arch.shuffle_sync(own, (lane - distance) & 31))
        return select(lane >= distance, lower, 0)

    for distance in (1, 2, 4, 8, 16):
        value = combine(value, from_lower_lane(value, distance))
    store_if(lane == 31, shared_base() + 4 * warp, [value])
    cute.arch.sync_threads()
    before, total = combine(carry, from_lower_lane(value, 1)), carry
    for other in range(_WARPS):
        (part,) = load(shared_base() + 4 * other, Int32)
        before, total = combine(before, select(other < warp, part, 0)), combine(total, part)
    cute.arch.sync_threads()
    return before, total
