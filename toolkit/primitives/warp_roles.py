"""What warp-specialised kernels have in common: a warpgroup that hands work to the consumers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from .channel import Channel
from .scalar import larger
from .shared_memory import SharedMemory

WARPS = 4  # in a warpgroup
THREADS = 32 * WARPS
# The scheduler claims tiles and loads the operand that stays. The producer loads those that stream.
SCHEDULER_WARP, PRODUCER_WARP = 0, 1

# Claiming a tile early would tie it to a block that may be busy for long. These last steps of the
# tile before are enough to hide the claim and the first loads.
_CLAIM_AHEAD_STEPS = 2


@dataclass(frozen=True)
class WorkQueue:
    """Carries each claimed tile to the other warps.

    A `tile_index` counts the tiles of this block, and an item counts their steps.
    """

    work_ring: Channel
    demand: Channel
    stop: Any  # a work item whose `steps` is negative

    @staticmethod
    def of(memory: SharedMemory, readers: int, stop: Any) -> "WorkQueue":
        return WorkQueue(
            Channel.of(memory, "work_ring", readers), Channel.of(memory, "demand", 1), stop
        )

    @property
    def channels(self) -> tuple[Channel, Channel]:
        return self.work_ring, self.demand

    @cute.jit
    def fill(self, source: Any, load: Callable[[Any, Int32], None]) -> None:
        """Claim a pass's tiles until none is left. `load(work, tile_index)` starts each one."""
        tile_index = Int32(0)
        size = source.scheduler.size()
        number = source.scheduler.claim(tile_index)
        while number < size:
            work = source.describe(number)
            self.work_ring.send(tile_index, work)
            load(work, tile_index)
            tile_index += 1
            self.demand.acquire(tile_index)
            number = source.scheduler.claim(tile_index)
        self.work_ring.send(tile_index, self.stop)

    @cute.jit
    def drain(self, handle: Callable[[Any, Int32, Int32], None]) -> None:
        """Call `handle(work, tile_index, first item)` for each tile that this block claims."""
        tile_index = Int32(0)
        item = Int32(0)
        work = self.work_ring.receive(tile_index, self.stop)
        while work.steps >= 0:
            handle(work, tile_index, item)
            item += work.steps
            tile_index += 1
            work = self.work_ring.receive(tile_index, self.stop)

    @cute.jit
    def report_progress(self, tile_index: Int32, step: Int32, steps: Int32) -> None:
        """Ask for the next tile when the producer warp nears the end of this one."""
        if step == larger(steps - _CLAIM_AHEAD_STEPS, 0):
            self.demand.release(tile_index)
