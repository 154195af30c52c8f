"""Whether to split sequences so that more blocks can scan them. This looks at sizes only."""

from __future__ import annotations

from fa_linear.delta.kernels.variants import DeltaVariant

RESIDENT_THREADS = 256  # of the scans, on one multiprocessor
SHORTEST_SEGMENT = 8  # chunks

# A split call takes about as long as an unsplit scan of this many segments and this many chunks.
COST_IN_SEGMENTS = 2
COST_IN_CHUNKS = 16


def split_spacing(
    variant: DeltaVariant, chunks: int, batch: int, v_heads: int, multiprocessors: int
) -> int:
    """The chunks between split points. A packed batch may be one sequence, so it counts as one."""
    columns = v_heads * variant.directions * (variant.dv + variant.dk)
    resident_blocks = multiprocessors * RESIDENT_THREADS // variant.scan_threads
    segments = 1 + resident_blocks // (
        columns // variant.scan_columns
    )  # the summaries fill one wave
    spacing = max(-(-chunks // segments), SHORTEST_SEGMENT)
    worthwhile = chunks // batch > COST_IN_SEGMENTS * spacing + COST_IN_CHUNKS
    return spacing if worthwhile else chunks
