"""A block's allocation of tensor memory, and which part of it each warp reaches."""

from dataclasses import dataclass

from cutlass import Int32, cute

from fa_sm100._toolkit.primitives.channel import Channel, open_channels
from fa_sm100._toolkit.primitives.fragment import FRAGMENT_ROWS
from fa_sm100._toolkit.primitives.memory import load
from fa_sm100._toolkit.primitives.scalar import warp_index
from fa_sm100._toolkit.primitives.shared_memory import SharedMemory
from fa_sm100.tcgen05 import TensorCore, TmemRegion
from fa_sm100.variants import LANES, ColumnMap

MMA_WARP = 2  # starts every product, and allocates and frees
FRAGMENTS = LANES // FRAGMENT_ROWS


def own_fragment(half: Int32 | int) -> Int32:
    """A warp reaches only the quarter of the lanes that its place in its warpgroup gives it."""
    return 2 * (warp_index() & 3) + half


@dataclass(frozen=True)
class TmemAllocation:
    core: TensorCore
    columns: ColumnMap
    channel: Channel
    address: Int32

    @staticmethod
    def allocate(
        core: TensorCore,
        memory: SharedMemory,
        columns: ColumnMap,
        users: int,
        channels: tuple[Channel, ...],
    ) -> "TmemAllocation":
        """Open the block's channels too. `users` warps, besides the MMA warp, must `leave`."""
        channel = Channel.of(memory, "tmem", readers=1, writers=users + 1)
        _allocate(core, channel.buffers)
        open_channels((*channels, channel))
        (address,) = load(channel.buffers, Int32)
        return TmemAllocation(core, columns, channel, cute.arch.make_warp_uniform(address))

    def region(self, name: str, tile: Int32 | int | None = None) -> TmemRegion:
        """The columns of this name, or those of one tile if each has its own."""
        starts, widths = self.columns.starts, self.columns.widths
        if tile is None:
            return TmemRegion(self.address + starts[name], widths[name])
        first = starts[f"{name}0"]
        apart = starts.get(f"{name}1", first) - first
        return TmemRegion(self.address + (first + tile * apart), widths[f"{name}0"])

    def leave(self) -> None:
        self.channel.publish(Int32(0))

    def free(self) -> None:
        """The MMA warp's last act. Its commit keeps the block alive for all earlier ones."""
        self.core.commit(self.channel.full(Int32(0)))
        self.channel.wait(Int32(0))
        self.core.free(self.address)


@cute.jit
def _allocate(core: TensorCore, slot: Int32) -> None:
    if warp_index() == MMA_WARP:
        core.allocate(slot)
