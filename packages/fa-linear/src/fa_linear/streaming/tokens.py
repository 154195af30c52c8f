"""Where a sequence's tokens are, for the kernels of steps that take several."""

import cutlass
from cutlass import Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import load
from fa_linear._toolkit.primitives.scalar import lane_index, larger, select, smaller, warp_max
from fa_linear._toolkit.primitives.sequences import Span

PREFETCHED_TOKENS = 4  # a usual number of drafts, and the token before them


@cute.jit
def tokens_of(sequence: Int32, cu_seqlens: Int64, rows: Int32) -> Span:
    """A row of a dense batch if `cu_seqlens` is 0. A whole warp calls this for one sequence.

    Boundaries are read as a running maximum, so no two sequences overlap whatever their values.
    """
    start = Int32(0)
    end = rows
    if cu_seqlens != 0:
        for number in cutlass.range(lane_index(), sequence + 1, 32, unroll=1):
            start = larger(start, load(cu_seqlens + 4 * Int64(number), Int32)[0])
        cute.arch.sync_warp()
        start = smaller(warp_max(start), rows)
        end = smaller(larger(load(cu_seqlens + 4 * Int64(sequence + 1), Int32)[0], start), rows)
    return Span(select(cu_seqlens != 0, Int32(0), sequence), start, end - start)
