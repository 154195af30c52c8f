"""How the fused kernels divide a call. This looks at sizes only.

A block fills a multiprocessor, so time goes by waves of blocks. Its unit here is the time in which
a block summarizes one chunk.
"""

from __future__ import annotations

from fa_linear.host import ceil_div

_SHORTEST_SEGMENT = 4  # chunks
_SPLIT_COST = 6  # two more launches
_COMBINE_COST = 0.6  # for each segment of a sequence
_START_COST = 1.5  # of a block, until its pipeline is full
_MOST_WAVES = 3


def split_spacing(
    chunks: int, batch: int, heads: int, multiprocessors: int, directions: int, scan_cost: float
) -> int:
    """A packed batch counts as one sequence, as it may be. `scan_cost` is that of one chunk."""
    length = chunks // batch

    def cost(segments: int) -> float:
        spacing = ceil_div(length, segments)
        scans = ceil_div(batch * heads * segments, multiprocessors) * scan_cost
        summaries = ceil_div(batch * heads * (segments - 1) * 2 * directions, multiprocessors)
        fixed = _SPLIT_COST + _COMBINE_COST * segments if segments > 1 else 0
        return (scans + summaries) * (spacing + _START_COST) + fixed

    most = min(length // _SHORTEST_SEGMENT, _MOST_WAVES * multiprocessors // (batch * heads))
    segments = min(range(1, max(most, 1) + 1), key=cost)
    return ceil_div(length, segments) if segments > 1 else chunks


def scan_solves(chunks: int, sequences: int, heads: int, multiprocessors: int) -> bool:
    """Solving lengthens each step, which pays if memory is the bound and the pipeline fills."""
    return 4 * sequences * heads >= 3 * multiprocessors and chunks >= 4 * sequences
