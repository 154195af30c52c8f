"""What each thread of the scorer passes to the two accumulator threads that have its rows."""

from dataclasses import dataclass

from cutlass import Float32, Int32, Int64, cute

from fa_sm90._toolkit.primitives import fragment
from fa_sm90._toolkit.primitives.channel import Channel
from fa_sm90._toolkit.primitives.memory import load, store
from fa_sm90._toolkit.primitives.scalar import thread_index
from fa_sm90._toolkit.primitives.warp_roles import THREADS
from fa_sm90._toolkit.wide.forward_pass import Targets
from fa_sm90.wide.variants import PROBS_BYTES


@dataclass(frozen=True)
class Handover:
    """Every message has a factor for each of the two rows of the output."""

    channel: Channel

    def send_step(self, message: Int32, corrections: cute.Tensor, probs: cute.Tensor) -> None:
        buffer = self.channel.acquire(message)
        fragment.to_shared(cute.recast_tensor(probs, Float32), buffer)
        store(_own(buffer + PROBS_BYTES, 8), [corrections[0], corrections[1]])
        self.channel.publish(message)

    def receive_step(self, message: Int32, probs: cute.Tensor) -> list[Float32]:
        buffer = self.channel.wait(message)
        fragment.from_shared(cute.recast_tensor(probs, Float32), buffer)
        corrections = load(_own(buffer + PROBS_BYTES, 8), Float32, 2)
        self.channel.release(message)
        return corrections

    def send_end(self, message: Int32, factors: list[Float32], targets: Targets) -> None:
        """The accumulators have no registers to remember an item."""
        buffer = self.channel.acquire(message)
        store(_own(buffer, 32), targets.rows)
        store(_own(buffer, 32) + 16, [Int32(targets.is_split)])
        store(_own(buffer + PROBS_BYTES, 8), factors)
        self.channel.publish(message)

    def receive_end(self, message: Int32) -> tuple[list[Float32], Targets]:
        buffer = self.channel.wait(message)
        rows, (is_split,) = load(_own(buffer, 32), Int64, 2), load(_own(buffer, 32) + 16, Int32)
        factors = load(_own(buffer + PROBS_BYTES, 8), Float32, 2)
        self.channel.release(message)
        return factors, Targets(rows, is_split != 0)


def _own(array: Int32, size: int) -> Int32:
    return array + size * (thread_index() & (THREADS - 1))
