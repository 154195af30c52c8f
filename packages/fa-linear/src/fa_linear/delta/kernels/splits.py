"""Whether to split sequences so that more blocks can scan them. This looks at sizes only."""

from __future__ import annotations

from fa_linear.delta.kernels.config import DeltaConfig
from fa_linear.host import ceil_div

RESIDENT_THREADS = 256  # of the scans, on one multiprocessor
SHORTEST_SEGMENT = 8  # chunks

# A split call takes about as long as an unsplit scan of this many segments and this many chunks.
COST_IN_SEGMENTS = 2
COST_IN_CHUNKS = 16


def split_spacing(
    config: DeltaConfig, chunks: int, batch: int, v_heads: int, multiprocessors: int
) -> int:
    """The chunks between split points. A packed batch counts as one sequence, as it may be."""
    columns = v_heads * config.directions * (config.dv + config.dk)
    resident_blocks = multiprocessors * RESIDENT_THREADS // config.scan_threads
    segments = 1 + resident_blocks // (
        columns // config.scan_columns
    )  # the summaries fill one wave
    spacing = max(ceil_div(chunks, segments), SHORTEST_SEGMENT)
    worthwhile = chunks // batch > COST_IN_SEGMENTS * spacing + COST_IN_CHUNKS
    return spacing if worthwhile else chunks
