"""Addresses in the scratch memory that the three passes of a backward share."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Constexpr, Int32, Int64, cute

from ..primitives.memory import address_of, load
from ..primitives.scalar import ceil_div, clamp, divide
from ..primitives.sequences import QUERIES, Sequence, Sequences
from .inputs import AttentionInputs
from .mask import Interval
from .workspace import OCTET_ROWS, QueryGradientSums, RowRecord


class QueryTileCoords(NamedTuple):
    sequence: Sequence
    head: Int32
    tile: Int32
    first_row: Int32


class RowProducts(NamedTuple):
    """Where dQ has a pass of its own, each row's out . dout takes the place of the sums."""

    start: Int64
    heads: Int32
    rows: Int32

    def address(self, batch: Int32, head: Int32, token: Int32) -> Int64:
        first = (Int64(batch) * Int64(self.heads) + Int64(head)) * Int64(self.rows)
        return self.start + 4 * (first + Int64(token))


@dataclass(frozen=True)
class GradientWorkspace:
    sequences: Sequences
    heads: Int32
    records: Int64
    sums: Int64
    octets: Int32
    record: Constexpr[RowRecord]
    sums_layout: Constexpr[QueryGradientSums]

    @staticmethod
    def of(
        inputs: AttentionInputs,
        sequences: Sequences,
        records: cute.Tensor,
        sums: cute.Tensor,
        record: RowRecord,
        floats_at_once: int,
    ) -> "GradientWorkspace":
        batch, rows, heads, dim = inputs.q.shape
        return GradientWorkspace(
            sequences,
            heads,
            address_of(records),
            address_of(sums),
            QueryGradientSums.octet(batch * rows, sequences.count),
            record,
            QueryGradientSums(dim, floats_at_once),
        )

    def tile_and_head(self) -> tuple[Int32, Int32]:
        """For a block of the preprocess or the postprocess.

        They go against the order of the main kernel, so that each starts on what is still in L2.
        """
        return divide(cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0], self.heads)

    def locate(self, tile: Int32, head: Int32) -> QueryTileCoords:
        sequence = self.sequences.holding(QUERIES, tile)
        first_row = (tile - sequence.first_tiles[QUERIES]) * self.record.rows
        return QueryTileCoords(sequence, head, tile, first_row)

    def record_of(self, head: Int32, tile: Int32) -> Int64:
        """`tile` counts query tiles over the whole call."""
        return self.records + self.record.offset(head, Int64(tile), self.heads)

    def keys_reached(self, tile: Int32) -> Interval:
        return Interval(*load(self.record_of(Int32(0), tile) + self.record.reached_keys, Int32, 2))

    def first_octet(self, sequence: Sequence) -> Int32:
        first_row = sequence.queries.batch * self.sequences.rows[QUERIES] + sequence.queries.start
        return QueryGradientSums.octet(first_row, sequence.number)

    def sums_of(self, head: Int32, panel: Int32 | int, octet: Int32) -> Int64:
        return self.sums + self.sums_layout.offset(Int64(head), panel, octet, self.octets)

    @property
    def products(self) -> RowProducts:
        return RowProducts(self.sums, self.heads, self.sequences.rows[QUERIES])


def octets_within(length: Int32, first_row: Int32, rows: int) -> Int32:
    """How many octets of a run of rows hold tokens of the sequence."""
    return ceil_div(clamp(length - first_row, 0, rows), OCTET_ROWS)
