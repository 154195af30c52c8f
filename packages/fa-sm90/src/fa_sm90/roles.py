"""What the two kernels have in common: a copying warpgroup that hands work to computing ones."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from cutlass import Int32, cute

from fa_core.device.channel import Channel
from fa_core.device.scalar import larger
from fa_core.kernels.shared_memory import SharedMemory

WARPS = 4  # in a warpgroup
THREADS = 32 * WARPS
CLAIMING_WARP, STREAMING_WARP = 0, 1

# Claiming a tile early would tie it to a block that may be busy for long. These last steps of the
# tile before are enough to hide the claim and the first loads.
_CLAIM_AHEAD_STEPS = 2

Work = TypeVar("Work")


def register_budgets(computing_warpgroups: int, knobs: Any = ()) -> tuple[int, int]:
    """Registers of a copying and of a computing thread, out of an SM's 65,536."""
    if "r232" in knobs:
        return (40, 232)
    return {2: (24, 240), 3: (32, 160)}[computing_warpgroups]


@dataclass(frozen=True)
class WorkQueue(Generic[Work]):
    """Carries each claimed tile to the other warps. A negative `steps` tells them to stop."""

    mail: Channel
    demand: Channel
    stop: Work

    @staticmethod
    def of(memory: SharedMemory, readers: int, stop: Any) -> "WorkQueue[Any]":
        return WorkQueue(Channel.of(memory, "mail", readers), Channel.of(memory, "demand", 1), stop)

    def wait_for_demand(self, turn: Int32) -> None:
        self.demand.acquire(turn)

    def put(self, turn: Int32, work: Work) -> None:
        self.mail.send(turn, work)

    def get(self, turn: Int32) -> Work:
        return self.mail.receive(turn, self.stop)

    @cute.jit
    def report_progress(self, turn: Int32, step: Int32, steps: Int32) -> None:
        """Ask for the next tile when the streaming warp nears the end of this one."""
        if step == larger(steps - _CLAIM_AHEAD_STEPS, 0):
            self.demand.release(turn)
