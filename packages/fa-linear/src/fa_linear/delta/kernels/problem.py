"""A call as the kernels see it: its tensors, its chunks, and its split points."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple, TypeVar

from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from fa_linear._toolkit.primitives.memory import address_of
from fa_linear._toolkit.primitives.scalar import ceil_div, clamp, divide, larger, select, smaller
from fa_linear._toolkit.primitives.sequences import KEYS, Sequence, Sequences, Span
from fa_linear.delta.kernels.config import DeltaConfig
from fa_linear.delta.kernels.layouts import CHUNK, SUBTILE, SplitPoint
from fa_linear.delta.kernels.stash import anchored
from fa_linear.delta.kernels.subtiles import SubtileMath

_Gated = TypeVar("_Gated", bound="GatedProblem")


class DeltaChunk(NamedTuple):
    number: Int32  # counted over the whole call
    inputs: Span  # empty outside `cu_seqlens`, so that all reads as 0 and all results are 0
    results: Span


class DeltaSegment(NamedTuple):
    """Consecutive chunks of one sequence, from `first` up to `end`: what one block scans."""

    sequence: Sequence
    first: Int32
    end: Int32

    @staticmethod
    def whole(sequence: Sequence) -> "DeltaSegment":
        first = sequence.first_tiles[KEYS]
        return DeltaSegment(sequence, first, first + ceil_div(sequence.keys.length, CHUNK))

    @staticmethod
    def of_integers(values: list[Int32]) -> "DeltaSegment":
        first, end, number, first_chunk, is_padding, *span = values
        rows = Span(*span)
        return DeltaSegment(
            Sequence(number, rows, rows, (first_chunk, first_chunk), is_padding), first, end
        )

    def integers(self) -> list[Int32]:
        number, _, rows, first_chunks, is_padding = self.sequence
        return [self.first, self.end, number, first_chunks[KEYS], is_padding, *rows]

    def is_split_at(self, number: Int32) -> Boolean:
        return (self.first < number) & (number < self.end)

    def chunk(self, number: Int32) -> DeltaChunk:
        """A chunk outside the segment has no rows."""
        rows = self.sequence.keys
        skipped = (number - self.sequence.first_tiles[KEYS]) * CHUNK
        inside = (self.first <= number) & (number < self.end)
        length = select(inside, smaller(rows.length - skipped, CHUNK), 0)
        results = Span(rows.batch, rows.start + select(inside, skipped, 0), length)
        inputs = results._replace(length=select(self.sequence.is_padding == 0, length, 0))
        return DeltaChunk(number, inputs, results)


@dataclass(frozen=True)
class DeltaProblem:
    """Scratch memory and fp32 tensors are given by address, and an absent one as 0."""

    config: Constexpr[DeltaConfig]
    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    sequences: Sequences
    records: Int64
    chunks: Int32  # a bound, if packed
    splits: Int64
    split_spacing: Int32  # a split point precedes every chunk whose number is a multiple of this
    longest_unsplit: Int32  # chunks. A sequence of at most so many ignores its split points
    scan_solves: Int32  # whether the forward's scan writes the records, in place of `prepare`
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
    def arithmetic(self) -> SubtileMath:
        return SubtileMath(self.k.element_type)

    @property
    def split_count(self) -> Int32:
        return divide(self.chunks - 1, self.split_spacing)[0]

    def anchored(self, zero: Int32) -> "DeltaProblem":
        q, k, v = (anchored(tensor, zero) for tensor in (self.q, self.k, self.v))
        return replace(self, q=q, k=k, v=v)

    def holding(self, number: Int32) -> DeltaSegment:
        """The sequence of a chunk. A whole warp calls this with the same number."""
        return DeltaSegment.whole(self.sequences.holding(KEYS, number))

    def numbered(self, number: Int32) -> DeltaSegment:
        return DeltaSegment.whole(self.sequences.numbered(number))

    def is_split_at(self, whole: DeltaSegment, split: Int32) -> Boolean:
        return whole.is_split_at(split) & self._is_long(whole)

    def _is_long(self, whole: DeltaSegment) -> Boolean:
        return whole.end - whole.first > self.longest_unsplit

    def up_to_split(self, whole: DeltaSegment, first: Int32) -> DeltaSegment:
        """The chunks of a sequence from `first` to the next split point."""
        split = (divide(first, self.split_spacing)[0] + 1) * self.split_spacing
        end = select(self._is_long(whole), smaller(split, whole.end), whole.end)
        return DeltaSegment(whole.sequence, first, end)

    def back_to_split(self, whole: DeltaSegment, split: Int32) -> DeltaSegment:
        """The chunks of a sequence between a split point and the one before."""
        return DeltaSegment(whole.sequence, larger(split - self.split_spacing, whole.first), split)

    def record(self, number: Int32, head: Int32) -> Int64:
        """A scan reads ahead of its last chunk, so the number is clamped."""
        index = self._by_head(clamp(number, 0, self.chunks - 1), head)
        return self.records + index * self.config.record_bytes

    def checkpoint(self, base: Int64, number: Int32, head: Int32, part: Int32) -> Int64:
        index = self._by_head(number, head) * (self.config.dv // SUBTILE) + Int64(part)
        return base + index * self.config.checkpoint.size

    def split(self, number: Int32, head: Int32, reverse: Int32 | int) -> Int64:
        """The floats of the split point before a chunk."""
        split = divide(number, self.split_spacing)[0] - 1
        index = self._by_head(split * self.config.directions + reverse, head)
        return self.splits + index * SplitPoint(self.config.dk, self.config.dv).size

    def state(self, base: Int64, sequence: Sequence, head: Int32) -> Int64:
        """A sequence's part of a tensor of states, or 0 if it has none."""
        index = self._by_head(sequence.number - int(self.config.packed), head)
        address = base + index * (4 * self.config.dk * self.config.dv)
        return select((base != 0) & (sequence.is_padding == 0), address, 0)

    def token_float(self, base: Int64, span: Span, row: Int32, head: Int32) -> Int64:
        """An element of a contiguous tensor that is shaped like g."""
        token = Int64(span.batch) * Int64(self.k.shape[1]) + Int64(span.start + row)
        return base + 4 * self._by_head(token, head)

    def _by_head(self, outer: Int32 | Int64, head: Int32) -> Int64:
        return Int64(outer) * Int64(self.v_heads) + Int64(head)


@dataclass(frozen=True)
class GatedProblem(DeltaProblem):
    """With the inputs from which records are made."""

    g: Int64
    beta: Int64
    scale: Float32

    @classmethod
    def of(cls: type[_Gated], problem: DeltaProblem, *gates: Int64 | Float32) -> _Gated:
        return cls(*(getattr(problem, field.name) for field in fields(problem)), *gates)


def row_address(tensor: cute.Tensor, span: Span, row: Int32, head: Int32) -> Int64:
    return address_of(tensor, span.batch, span.start + row, head)


def row_bytes(tensor: cute.Tensor) -> Int64:
    return 2 * Int64(tensor.stride[1])
