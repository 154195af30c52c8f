"""The order in which the blocks of a persistent kernel take tiles."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Constexpr, Int32, cute

from fa_core.device.memory import pointer
from fa_core.device.scalar import ceil_div, clamp, divide, lane_index, select
from fa_core.device.sequences import Sequence, Sequences
from fa_core.kernels.workspace import SequenceTable


class Ticket(NamedTuple):
    sequence: Sequence
    head: Int32
    rank: Int32  # 0 for the tile of this head that is handed out first
    tiles: Int32  # of this head


@dataclass(frozen=True)
class Schedule:
    """Tiles go out head by head, so that blocks running together share operands in L2.

    Under a causal mask that would leave long tiles for the end. So the last heads, enough to hold
    `tail_tiles` tiles, are interleaved and go out rank by rank. Within a head, a lower rank is
    always claimed earlier, which the deterministic backward relies on.
    """

    sequences: Sequences
    heads: Int32
    tail_tiles: Int32
    side: Constexpr[int]

    def size(self) -> Int32:
        return self.sequences.total_tiles(self.side) * self.heads

    @cute.jit
    def claim(self) -> Int32:
        """Draw the next number for this warp. There is no work left once it reaches `size`."""
        number = Int32(0)
        if lane_index() == 0:
            counter = pointer(self.sequences.table + SequenceTable.COUNTER, Int32)
            number = Int32(cute.arch.atomic_add(counter, Int32(1), sem="relaxed", scope="gpu"))
        return cute.arch.make_warp_uniform(number)

    def ticket(self, number: Int32) -> Ticket:
        sequences, side = self.sequences, self.side
        if sequences.packed:
            sequence = sequences.holding(side, divide(number, self.heads)[0])
            tiles = sequences.tiles_in(side, (sequence.queries, sequence.keys)[side].length)
            number -= sequence.first_tiles[side] * self.heads
            return Ticket(sequence, *self._order(number, self.heads, tiles), tiles)
        tiles = sequences.tiles_in(side, sequences.rows[side])
        batch_head, rank = self._order(number, sequences.count * self.heads, tiles)
        batch, head = divide(batch_head, self.heads)
        return Ticket(sequences.dense(batch), head, rank, tiles)

    def _order(self, number: Int32, heads: Int32, tiles: Int32) -> tuple[Int32, Int32]:
        interleaved = clamp(ceil_div(self.tail_tiles, tiles), 1, heads)
        leading = heads - interleaved
        in_tail = number >= leading * tiles
        slow, fast = divide(
            select(in_tail, number - leading * tiles, number), select(in_tail, interleaved, tiles)
        )
        return select(in_tail, leading + fast, slow), select(in_tail, slow, fast)
