"""A call as the kernels see it: its tensors, its chunks, and the places where it is cut."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass import Boolean, Constexpr, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import address_of
from fa_linear._toolkit.primitives.scalar import ceil_div, clamp, divide, larger, select, smaller
from fa_linear._toolkit.primitives.sequences import KEYS, Sequence, Sequences, Span
from fa_linear.delta.kernels.layouts import CHUNK, SIDE, Checkpoint, Cut, Record
from fa_linear.delta.kernels.parking import anchored
from fa_linear.delta.kernels.squares import Arithmetic
from fa_linear.delta.kernels.variants import DeltaVariant


class Chunk(NamedTuple):
    number: Int32  # counted over the whole call
    inputs: Span  # empty outside `cu_seqlens`, so that all reads as 0 and all results are 0
    results: Span


class Run(NamedTuple):
    """The consecutive chunks from `first` up to `end` of one sequence."""

    sequence: Sequence
    first: Int32
    end: Int32

    @staticmethod
    def whole(sequence: Sequence) -> "Run":
        first = sequence.first_tiles[KEYS]
        return Run(sequence, first, first + ceil_div(sequence.keys.length, CHUNK))

    @staticmethod
    def of_integers(values: list[Int32]) -> "Run":
        first, end, number, first_chunk, is_padding, *span = values
        rows = Span(*span)
        return Run(Sequence(number, rows, rows, (first_chunk, first_chunk), is_padding), first, end)

    def integers(self) -> list[Int32]:
        number, _, rows, first_chunks, is_padding = self.sequence
        return [self.first, self.end, number, first_chunks[KEYS], is_padding, *rows]

    def is_cut_at(self, number: Int32) -> Boolean:
        return (self.first < number) & (number < self.end)

    def chunk(self, number: Int32) -> Chunk:
        """A chunk outside the run has no rows."""
        rows = self.sequence.keys
        skipped = (number - self.sequence.first_tiles[KEYS]) * CHUNK
        inside = (self.first <= number) & (number < self.end)
        length = select(inside, smaller(rows.length - skipped, CHUNK), 0)
        results = Span(rows.batch, rows.start + select(inside, skipped, 0), length)
        inputs = results._replace(length=select(self.sequence.is_padding == 0, length, 0))
        return Chunk(number, inputs, results)


@dataclass(frozen=True)
class Problem:
    """Scratch memory and fp32 tensors are given by address, and an absent one as 0."""

    variant: Constexpr[DeltaVariant]
    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    sequences: Sequences
    records: Int64
    chunks: Int32  # a bound, if packed
    cuts: Int64
    cut_spacing: Int32  # sequences are cut before every chunk whose number is a multiple of this
    normalize: Int32

    @property
    def heads(self) -> Int32:
        return self.k.shape[2]

    @property
    def v_heads(self) -> Int32:
        return self.v.shape[2]

    @property
    def group(self) -> Int32:
        return divide(self.v_heads, self.heads)[0]

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.k.element_type)

    @property
    def cut_count(self) -> Int32:
        return divide(self.chunks - 1, self.cut_spacing)[0]

    def anchored(self, zero: Int32) -> "Problem":
        q, k, v = (anchored(tensor, zero) for tensor in (self.q, self.k, self.v))
        return replace(self, q=q, k=k, v=v)

    def holding(self, number: Int32) -> Run:
        """The sequence of a chunk. A whole warp calls this with the same number."""
        return Run.whole(self.sequences.holding(KEYS, number))

    def numbered(self, number: Int32) -> Run:
        return Run.whole(self.sequences.numbered(number))

    def up_to_cut(self, whole: Run, first: Int32) -> Run:
        """The chunks of a sequence from `first` to the next cut."""
        cut = (divide(first, self.cut_spacing)[0] + 1) * self.cut_spacing
        return Run(whole.sequence, first, smaller(cut, whole.end))

    def back_to_cut(self, whole: Run, cut: Int32) -> Run:
        """The chunks of a sequence between a cut and the one before."""
        return Run(whole.sequence, larger(cut - self.cut_spacing, whole.first), cut)

    def record(self, number: Int32, head: Int32) -> Int64:
        """A scan reads ahead of its last chunk, so the number is clamped."""
        index = self._by_head(clamp(number, 0, self.chunks - 1), head)
        return self.records + index * Record.BYTES

    def checkpoint(self, base: Int64, number: Int32, head: Int32, part: Int32) -> Int64:
        index = self._by_head(number, head) * (self.variant.dv // SIDE) + Int64(part)
        return base + index * Checkpoint(self.variant.dk).size

    def cut(self, number: Int32, head: Int32, reverse: Int32 | int) -> Int64:
        """The floats of the cut before a chunk."""
        cut = divide(number, self.cut_spacing)[0] - 1
        index = self._by_head(cut * self.variant.directions + reverse, head)
        return self.cuts + index * Cut(self.variant.dk, self.variant.dv).size

    def state(self, base: Int64, sequence: Sequence, head: Int32) -> Int64:
        """A sequence's part of a tensor of states, or 0 if it has none."""
        index = self._by_head(sequence.number - int(self.variant.packed), head)
        address = base + index * (4 * self.variant.dk * self.variant.dv)
        return select((base != 0) & (sequence.is_padding == 0), address, 0)

    def token_float(self, base: Int64, span: Span, row: Int32, head: Int32) -> Int64:
        """An element of a contiguous tensor that is shaped like g."""
        token = Int64(span.batch) * Int64(self.k.shape[1]) + Int64(span.start + row)
        return base + 4 * self._by_head(token, head)

    def _by_head(self, outer: Int32 | Int64, head: Int32) -> Int64:
        return Int64(outer) * Int64(self.v_heads) + Int64(head)


def row_address(tensor: cute.Tensor, span: Span, row: Int32, head: Int32) -> Int64:
    return address_of(tensor, span.batch, span.start + row, head)


def row_bytes(tensor: cute.Tensor) -> Int64:
    return 2 * Int64(tensor.stride[1])
