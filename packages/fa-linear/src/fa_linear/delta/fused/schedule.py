"""How the fused kernels divide a call. This looks at sizes only.

A block fills a multiprocessor, so time goes by waves of blocks. Costs are in microseconds.
"""

from __future__ import annotations

from typing import NamedTuple

from fa_linear.delta.kernels.variants import DeltaSizes
from fa_linear.host import ceil_div

_SHORTEST_SEGMENT = 4  # chunks
_MOST_WAVES = 3
_START_CHUNKS = 1.5  # the time until a block's pipeline is full
_SPLIT_COST = 6  # two more launches
_COMBINE_COST = 0.7  # for each segment of a sequence


class ChunkCosts(NamedTuple):
    """Of one chunk in one block."""

    summary: float  # in each direction
    scans: float


def split_spacing(sizes: DeltaSizes, directions: int, costs: ChunkCosts) -> int:
    """A packed batch counts as one sequence, as it may be."""
    length, blocks = sizes.chunks // sizes.batch, sizes.batch * sizes.v_heads

    def cost(segments: int) -> float:
        scans, summaries = (
            ceil_div(blocks * count, sizes.multiprocessors)
            for count in (segments, (segments - 1) * directions)
        )
        chunks = ceil_div(length, segments) + _START_CHUNKS
        fixed = _SPLIT_COST + _COMBINE_COST * segments if segments > 1 else 0
        return (scans * costs.scans + summaries * costs.summary) * chunks + fixed

    most = min(length // _SHORTEST_SEGMENT, _MOST_WAVES * sizes.multiprocessors // blocks)
    segments = min(range(1, max(most, 1) + 1), key=cost)
    return ceil_div(length, segments) if segments > 1 else sizes.chunks


def refined(spacing: int, sizes: DeltaSizes) -> int:
    """For uneven sequences and long steps: a second wave of blocks evens out the first."""
    return max(ceil_div(spacing, 2), _SHORTEST_SEGMENT) if spacing < sizes.chunks else spacing


def longest_unsplit(spacing: int, directions: int, costs: ChunkCosts) -> int:
    """A packed batch may hold short sequences, whose summaries would cost more than they save."""
    return int(spacing * (1 + directions * costs.summary / costs.scans))


def fills_the_pipelines(sizes: DeltaSizes) -> bool:
    """Solving in the scan lengthens each step. That pays if the GPU is full and the scans long."""
    is_full = 4 * sizes.batch * sizes.v_heads >= 3 * sizes.multiprocessors
    return is_full and sizes.chunks >= 4 * sizes.batch
