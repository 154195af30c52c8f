"""How the rows of a call are divided into tiles, each of which lies within one sequence."""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import load
from fa_linear._toolkit.primitives.scalar import clamp, divide, select


class ConvTiling(NamedTuple):
    """Packed rows form spans: the padding before the sequences, each sequence, the padding after.

    Span `n` starts at tile `start // tile_rows + n`. That needs no prefix sum, gives an empty
    sequence a tile to pass its state through, and leaves at most one tile a span unused.
    """

    boundaries: Int64  # int32, within the rows and non-decreasing; 0 if the batch is dense
    sequences: Int32
    count: Int32
    log2_rows: Int32


class ConvTile(NamedTuple):
    is_padding: Boolean
    sequence: Int32
    batch: Int32
    start: Int32  # the sequence's first row in the tensor
    length: Int32  # of the sequence
    first: Int32  # the tile's first row in the sequence
    rows: Int32

    @property
    def is_used(self) -> Boolean:
        return (self.rows > 0) | (self.first == 0)


@cute.jit
def locate(tiles: ConvTiling, number: Int32, tensor_rows: Int32) -> ConvTile:
    sequence, batch, start, end, index = Int32(0), Int32(0), Int32(0), tensor_rows, Int32(0)
    if tiles.boundaries == 0:
        batch, index = divide(number, ((tensor_rows - 1) >> tiles.log2_rows) + 1)
        sequence = batch
    else:
        span, beyond = Int32(0), tiles.sequences + 2
        while beyond - span > 1:
            middle = (span + beyond) >> 1
            row = load(tiles.boundaries + 4 * Int64(middle - 1), Int32)[0]
            reached = (row >> tiles.log2_rows) + middle <= number
            span, start = select(reached, middle, span), select(reached, row, start)
            beyond, end = select(reached, beyond, middle), select(reached, end, row)
        sequence = span - 1
        index = number - (start >> tiles.log2_rows) - span
    first, length = index << tiles.log2_rows, end - start
    rows = clamp(length - first, 0, Int32(1) << tiles.log2_rows)
    is_padding = (sequence < 0) | (sequence >= tiles.sequences)
    return ConvTile(is_padding, sequence, batch, start, length, first, rows)
