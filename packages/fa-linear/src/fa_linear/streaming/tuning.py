"""The choices that change how fast the memory-bound kernels run, but not what they compute."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block


@dataclass(frozen=True)
class StreamingTuning:
    threads: int  # in a block
    resident_threads: int  # on a multiprocessor, which caps the registers of each
    stages: int  # rows that a thread has in flight
    # The grid is at most this many times what is resident, and blocks loop over the rest.
    # It is not compiled in, so it stays out of a variant's key.
    waves: int = field(default=1, repr=False, compare=False)

    @property
    def name(self) -> str:
        return f"{self.threads}of{self.resident_threads}x{self.stages}"

    @property
    def resident_blocks(self) -> int:
        return max(1, self.resident_threads // self.threads)


class ConvTuning(NamedTuple):
    block: StreamingTuning
    channels: int  # of a thread
    unroll: int
    tile_rows: int  # a power of two


class DeltaStepTuning(NamedTuple):
    lanes: int  # threads across the columns of a state
    rows: int  # of a state, held by one thread
    resident_threads: int


# A backward writes partial weight gradients for each thread, so it runs in one wave.
CONV = {
    "forward": ConvTuning(StreamingTuning(128, 384, 8, 64), channels=8, unroll=3, tile_rows=16),
    "backward": ConvTuning(StreamingTuning(128, 256, 8, 1), channels=8, unroll=3, tile_rows=64),
}
# By direction, and by the number of 16-byte vectors of a row that one thread holds.
NORM = {
    ("forward", 1): StreamingTuning(256, 768, 3, 16),
    ("forward", 2): StreamingTuning(256, 512, 3, 1),
    ("backward", 1): StreamingTuning(256, 512, 3, 1),
    ("backward", 2): StreamingTuning(128, 384, 3, 1),
}
DELTA_STEP = DeltaStepTuning(lanes=32, rows=16, resident_threads=512)
# By whether it needs many registers: with fp32 inputs, or a state whose rows are not contiguous.
DELTA_STEPS = {False: StreamingTuning(128, 384, 1), True: StreamingTuning(128, 256, 1)}


@functools.cache
def resident_blocks(tuning: StreamingTuning, shared_bytes: int, device: torch.device) -> int:
    """How many blocks the whole GPU runs at once."""
    gpu = torch.cuda.get_device_properties(device)
    fitting = gpu.shared_memory_per_multiprocessor // (shared_bytes + _RESERVED_SHARED_BYTES)
    return int(gpu.multi_processor_count * max(1, min(tuning.resident_blocks, fitting)))
