"""What the warps of a backward block share: the arguments, the work item and the channels."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, Int32, cute

from fa_core.device.channel import Channel
from fa_core.device.gradient_workspace import GradientWorkspace
from fa_core.device.mask import Mask
from fa_core.device.scalar import divide
from fa_core.device.schedule import Schedule
from fa_core.device.sequences import Span
from fa_core.device.softmax import Score
from fa_core.device.tile import Tile
from fa_core.device.tma import RowSource
from fa_sm90.roles import WARPS, WorkQueue
from fa_sm90.variants import BackwardVariant


class Work(NamedTuple):
    steps: Int32  # query tiles times the heads of the share; 0 if no row sees these keys
    first_key: Int32
    share: Int32  # a run of query heads with one KV head, and its index in dK and dV
    last_tile: Int32  # within the sequence
    first_tile: Int32  # of the sequence, within the call
    first_octet: Int32
    queries: Span
    keys: Span


@dataclass(frozen=True)
class Arguments:
    q: RowSource
    k: RowSource
    v: RowSource
    dout: RowSource
    dk: cute.Tensor
    dv: cute.Tensor
    workspace: GradientWorkspace
    schedule: Schedule
    mask: Mask
    score: Score
    scale: Float32
    group: Int32
    heads_in_share: Int32


@dataclass(frozen=True)
class Block:
    variant: BackwardVariant
    args: Arguments
    queue: WorkQueue[Work]
    k: Channel
    v: Channel
    q: Channel
    record: Channel  # travels with q, under its barriers
    dout: Channel
    slopes: Channel
    dscores: Channel

    @staticmethod
    def of(variant: BackwardVariant, arguments: Arguments) -> "Block":
        memory, both = variant.memory, 2 * WARPS
        zero = Int32(0)
        nothing = Span(zero, zero, zero)
        stop = Work(Int32(-1), zero, zero, zero, zero, zero, nothing, nothing)
        return Block(
            variant,
            arguments,
            WorkQueue.of(memory, both + 3, stop),
            *(Channel.of(memory, name, readers=both) for name in ("k", "v", "q", "record", "dout")),
            Channel.of(memory, "slopes", readers=WARPS, writers=WARPS),
            Channel.of(memory, "dscores", both, writers=both if variant.splits_keys else WARPS),
        )

    @property
    def channels(self) -> tuple[Channel, ...]:
        operands = (self.k, self.v, self.q, self.dout, self.slopes, self.dscores)
        return (*operands, self.dq(0), self.dq(1), self.queue.mail, self.queue.demand)

    def dq(self, warpgroup: Int32 | int) -> Channel:
        return Channel.of(self.variant.memory, "dq", readers=1, writers=WARPS).part(warpgroup, 2)

    def place_of_step(self, work: Work, step: Int32) -> tuple[Int32, Int32]:
        """The query tile and head. Tiles descend, so that causal blocks move through L2 together."""
        back, member = divide(step, self.args.heads_in_share)
        return work.last_tile - back, work.share * self.args.heads_in_share + member

    def key_tile(self, address: Int32) -> Tile:
        return Tile(address, self.variant.keys, self.args.dk.element_type)

    def query_tile(self, address: Int32) -> Tile:
        return Tile(address, self.variant.rows, self.args.dk.element_type)
