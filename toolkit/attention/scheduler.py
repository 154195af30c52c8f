"""The order in which blocks take tiles."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from fa_core.backend import OPEN_SIDE

from ..primitives.memory import pointer
from ..primitives.scalar import ceil_div, clamp, divide, lane_index, larger, select, smaller
from ..primitives.sequence_table import SequenceTable
from ..primitives.sequences import Sequence, Sequences
from .inputs import AttentionInputs

_LAST_SECTION_WAVES = 2
_RUNS_IN_HEAD = 4
_MOST_TOGETHER = 8
_FEWEST_LATE_RANKS = 24


class TileCoords(NamedTuple):
    sequence: Sequence
    head: Int32  # each split of the keys counts as one
    rank: Int32  # 0 for the tile of this head that is handed out first: the longest, if causal
    tiles: Int32  # of this head


@dataclass(frozen=True)
class TileScheduler:
    """Tiles go out head by head, so that blocks running together share operands in L2.

    Under a causal mask that would leave long tiles for the end. So the last heads form a section
    of about `section_tiles` tiles, which goes out a run of ranks at a time across its heads.

    A `key_range` may put long tiles anywhere, but if it is causal the last ranks are short. So a
    dense call with one `ends_on_last_ranks`: those of all heads go out after all other tiles.

    In a `staggered` schedule all heads are in such sections and a run is one rank. Consecutive
    ranks then start far enough apart that one seldom waits for the other's additions to dQ.

    Blocks claim tiles from a counter, unless the tiles are few enough to be `dealt`. Then
    they go to the blocks in turn, up and down, and no kernel has to reset a counter.

    Within a head a lower rank always goes out earlier, so waiting for one cannot deadlock.
    """

    sequences: Sequences
    heads: Int32
    section_tiles: Int32
    side: Constexpr[int]
    staggered: Any  # None, or 0 or 1 at run time
    ends_on_last_ranks: Constexpr[bool]
    together: Any = None  # how many entries of the batch take each of their tiles at once
    dealt: Any = None  # None, or 0 or 1 at run time

    @staticmethod
    def of(
        inputs: AttentionInputs,
        sequences: Sequences,
        side: int,
        heads: Int32,
        multiprocessors: Int32,
        staggered: Int32 | None = None,
    ) -> "TileScheduler":
        ends_on_last_ranks = inputs.key_range is not None and not sequences.packed
        section_tiles = _LAST_SECTION_WAVES * multiprocessors
        if not ends_on_last_ranks:
            section_tiles = select(inputs.window_right < OPEN_SIDE, section_tiles, 0)
        if staggered is not None:
            section_tiles = select(staggered != 0, multiprocessors, section_tiles)
        return TileScheduler(sequences, heads, section_tiles, side, staggered, ends_on_last_ranks)

    def sharing_bias(self, modifiers: Any) -> "TileScheduler":
        """Batch entries that have the same bias read it together, and once from memory."""
        if modifiers is None or modifiers.given.bias is None or self.sequences.packed:
            return self
        count, is_shared = self.sequences.count, modifiers.given.bias.stride[0] == 0
        together = select(is_shared, smaller(count & -count, _MOST_TOGETHER), 1)
        return replace(self, together=together, section_tiles=self.section_tiles // together)

    def dealing_to(self, blocks: Int32) -> "TileScheduler":
        """For a dense call in which no tile waits for another."""
        return replace(self, dealt=Int32(self.size() <= _LAST_SECTION_WAVES * blocks))

    def size(self) -> Int32:
        return self.sequences.total_tiles(self.side) * self.heads

    def most(self) -> Int32:
        """A bound on `size` that the host can compute."""
        return self.sequences.most_tiles(self.side) * self.heads

    @cute.jit
    def claim(self, earlier: Int32) -> Int32:
        """A block's number after so many others. There is no work left once it reaches `size`."""
        counter = self.sequences.table + SequenceTable.COUNTER
        if cutlass.const_expr(self.dealt is None):
            return draw(counter)
        block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        number = earlier * blocks + select(earlier & 1 == 0, block, blocks - 1 - block)
        if self.dealt == 0:
            number = draw(counter)
        return number

    def tile_coords(self, number: Int32) -> TileCoords:
        sequences, side = self.sequences, self.side
        if sequences.packed:
            sequence = sequences.holding(side, divide(number, self.heads)[0])
            tiles = sequences.tiles_in(side, (sequence.queries, sequence.keys)[side].length)
            number -= sequence.first_tiles[side] * self.heads
            heads = self.heads * sequences.splits_of(sequence)
            return TileCoords(sequence, *self._order(number, heads, tiles), tiles)
        tiles = sequences.tiles_in(side, sequences.rows[side])
        order = self._order_in_two_parts if self.ends_on_last_ranks else self._order
        together = 1 if self.together is None else self.together
        number, entry = divide(number, together)
        batch_head, rank = order(number, divide(sequences.count, together)[0] * self.heads, tiles)
        batch, head = divide(batch_head, self.heads)
        batch = batch * together + entry
        return TileCoords(sequences.numbered(batch), head, rank, tiles)

    def _order_in_two_parts(self, number: Int32, heads: Int32, tiles: Int32) -> tuple[Int32, Int32]:
        late = smaller(larger(ceil_div(self.section_tiles, heads), _FEWEST_LATE_RANKS), tiles)
        is_late = number >= (tiles - late) * heads
        first_rank, ranks = select(is_late, tiles - late, 0), select(is_late, late, tiles - late)
        head, rank = self._order(number - first_rank * heads, heads, ranks)
        return head, first_rank + rank

    def _order(self, number: Int32, heads: Int32, tiles: Int32) -> tuple[Int32, Int32]:
        """The head and the rank of a tile. Sections are counted from the end."""
        size = clamp(ceil_div(self.section_tiles, tiles), 1, heads)
        plain_head = divide(number, tiles)[0]
        first = smaller(plain_head, heads - size)
        members, run = select(first == heads - size, size, 1), ceil_div(tiles, _RUNS_IN_HEAD)
        if self.staggered is not None:
            end = heads - size * divide(heads - 1 - plain_head, size)[0]
            first = select(self.staggered != 0, larger(end - size, 0), first)
            members = select(self.staggered != 0, end - first, members)
            run = select(self.staggered != 0, Int32(1), run)
        if self.dealt is not None:  # nothing would make up for a rough order
            run = select(self.dealt != 0, Int32(1), run)
        runs_before, within = divide(number - first * tiles, members * run)
        head, rank = divide(within, smaller(run, tiles - runs_before * run))
        return first + head, runs_before * run + rank


@cute.jit
def draw(counter: Int64) -> Int32:
    """Its next number, for a whole warp."""
    number = Int32(0)
    if lane_index() == 0:
        place = pointer(counter, Int32)
        number = Int32(cute.arch.atomic_add(place, Int32(1), sem="relaxed", scope="gpu"))
    return cute.arch.make_warp_uniform(number)
