"""Whether to cut sequences so that more blocks can scan them. This looks at sizes only."""

from __future__ import annotations

from fa_linear.delta.kernels.variants import DeltaVariant

RESIDENT_THREADS = 256  # of the scans, on one multiprocessor
SHORTEST_RUN = 8  # chunks

# With cuts, a call takes about as long as an uncut scan of this many runs and this many chunks.
COST_IN_RUNS = 2
COST_IN_CHUNKS = 16


def cut_spacing(
    variant: DeltaVariant, chunks: int, batch: int, v_heads: int, multiprocessors: int
) -> int:
    """The chunks between cuts. A packed batch may be one long sequence, so it counts as one."""
    columns = v_heads * variant.directions * (variant.dv + variant.dk)
    resident_blocks = multiprocessors * RESIDENT_THREADS // variant.scan_threads
    runs = 1 + resident_blocks // (columns // variant.scan_columns)  # the summaries fill one wave
    spacing = max(-(-chunks // runs), SHORTEST_RUN)
    worthwhile = chunks // batch > COST_IN_RUNS * spacing + COST_IN_CHUNKS
    return spacing if worthwhile else chunks
