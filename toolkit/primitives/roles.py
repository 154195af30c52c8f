"""What warp-specialised kernels have in common: a warpgroup that hands work to the others."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from .channel import Channel
from .scalar import larger
from .shared_memory import SharedMemory

WARPS = 4  # in a warpgroup
THREADS = 32 * WARPS
CLAIMING_WARP, STREAMING_WARP = 0, 1

# Claiming a tile early would tie it to a block that may be busy for long. These last steps of the
# tile before are enough to hide the claim and the first loads.
_CLAIM_AHEAD_STEPS = 2


@dataclass(frozen=True)
class WorkQueue:
    """Carries each claimed tile to the other warps.

    A `turn` counts the tiles of this block, and an item counts their steps.
    """

    mail: Channel
    demand: Channel
    stop: Any  # a work item whose `steps` is negative

    @staticmethod
    def of(memory: SharedMemory, readers: int, stop: Any) -> "WorkQueue":
        return WorkQueue(Channel.of(memory, "mail", readers), Channel.of(memory, "demand", 1), stop)

    @property
    def channels(self) -> tuple[Channel, Channel]:
        return self.mail, self.demand

    @cute.jit
    def fill(self, source: Any, load: Callable[[Any, Int32], None]) -> None:
        """Claim the tiles of a pass until none is left. `load(work, turn)` starts each one."""
        turn = Int32(0)
        size = source.schedule.size()
        number = source.schedule.claim()
        while number < size:
            work = source.describe(number)
            self.mail.send(turn, work)
            load(work, turn)
            turn += 1
            self.demand.acquire(turn)
            number = source.schedule.claim()
        self.mail.send(turn, self.stop)

    @cute.jit
    def drain(self, handle: Callable[[Any, Int32, Int32], None]) -> None:
        """Call `handle(work, turn, first item)` for each tile that this block claims."""
        turn = Int32(0)
        item = Int32(0)
        work = self.mail.receive(turn, self.stop)
        while work.steps >= 0:
            handle(work, turn, item)
            item += work.steps
            turn += 1
            work = self.mail.receive(turn, self.stop)

    @cute.jit
    def report_progress(self, turn: Int32, step: Int32, steps: Int32) -> None:
        """Ask for the next tile when the streaming warp nears the end of this one."""
        if step == larger(steps - _CLAIM_AHEAD_STEPS, 0):
            self.demand.release(turn)
