"""Launching a kernel whose registers are capped so that several blocks share a multiprocessor."""

from typing import Any

from fa_linear.streaming.tuning import StreamingTuning

# Left to the driver. Unless it is told so, the DSL asks a GPU for it while compiling.
_DEFAULT_CARVEOUT = -1


def launch_blocks(
    kernel: Any, grid: Any, tuning: StreamingTuning, shared_bytes: int, stream: Any
) -> None:
    kernel.launch(
        grid=grid,
        block=tuning.threads,
        smem=shared_bytes,
        min_blocks_per_mp=tuning.resident_blocks,
        preferred_smem_carveout=_DEFAULT_CARVEOUT,
        stream=stream,
    )
