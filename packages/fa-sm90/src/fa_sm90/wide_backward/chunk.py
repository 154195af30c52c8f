"""The query tiles whose dS and P are in scratch memory together."""

from typing import NamedTuple

from cutlass import Int32, Int64

from fa_sm90._toolkit.attention.mask import Interval
from fa_sm90._toolkit.primitives.memory import load
from fa_sm90.wide_backward.variants import HULL_BYTES, SLOT_BYTES


class QueryChunk(NamedTuple):
    """The methods count heads and query tiles from the chunk's first."""

    slots: Int64
    hulls: Int64
    pitch: Int32
    key_tiles: Int32
    first_head: Int32
    heads: Int32
    first_tile: Int32
    tiles: Int32

    def slot(self, head: Int32, tile: Int32, key_tile: Int32) -> Int64:
        """dS and then P, each by rows. Key tiles count from the start of a sequence or list."""
        number = (head * self.tiles + tile) * self.pitch + key_tile
        return self.slots + Int64(number) * SLOT_BYTES

    def hull_address(self, tile: Int32) -> Int64:
        return self.hulls + Int64(HULL_BYTES * tile)

    def hull(self, tile: Int32) -> Interval:
        """The keys that a query tile reaches. Its other slots are never written."""
        return Interval(*load(self.hull_address(tile), Int32, 2))
