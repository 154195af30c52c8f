"""A run of query rows in the backward, with the heads of a KV group innermost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from ..attention.mask import Interval
from ..decode.attend import RowCoords
from ..primitives import async_copy
from ..primitives.memory import address_of, load, store_if
from ..primitives.scalar import Divisor, select, smaller
from ..primitives.sequences import Span
from .variants import RECORD_BYTES


class Records(NamedTuple):
    """What the preprocess leaves for each row: the keys that it sees, its lse and its delta."""

    address: Int64
    seq: Int32
    heads: Int32

    def of_row(self, batch: Int32, token: Int32, head: Int32) -> Int64:
        number = (Int64(batch) * Int64(self.seq) + Int64(token)) * Int64(self.heads) + Int64(head)
        return self.address + RECORD_BYTES * number


class QueryNote(NamedTuple):
    seen: Interval
    lse: Float32  # in base 2
    delta: Float32
    bias: Any  # the address of its bias for the sequence's first key


@dataclass(frozen=True)
class QueryRows:
    """As `KeyRows`. Past the run a row is its last one again, which does not exist."""

    records: Records
    bias: Any
    span: Span
    first_key: Int32  # the row of k at which the sequence starts
    kv_head: Int32
    group: Divisor
    run: Interval

    def row(self, offset: Int32) -> RowCoords:
        position = self.run.lo + offset
        token, member = self.group.divide(smaller(position, self.run.hi - 1))
        head = self.kv_head * self.group.value + member
        return RowCoords(self.span.start + token, head, position < self.run.hi)

    def addresses(self, row: RowCoords, tensors: Sequence[cute.Tensor]) -> list[Int64]:
        starts = (address_of(x, self.span.batch, row.token, row.head) for x in tensors)
        return [select(row.exists, start, 0) for start in starts]

    def note(self, row: RowCoords) -> QueryNote:
        return _read(self._record(row), self._bias_of(row))

    def stage_note(self, row: RowCoords, target: Int32, wanted: Boolean) -> None:
        """A row that does not exist gets zeros, so it sees no key."""
        size = select(row.exists, Int32(RECORD_BYTES), 0)
        async_copy.copy_chunk(target, self._record(row), size, wanted)
        if self.bias is not None:
            store_if(wanted, target + RECORD_BYTES, _words(self._bias_of(row)))

    def staged_note(self, address: Int32) -> QueryNote:
        bias = None if self.bias is None else load(address + RECORD_BYTES, Int64)[0]
        return _read(address, bias)

    def _record(self, row: RowCoords) -> Int64:
        return self.records.of_row(self.span.batch, row.token, row.head)

    def _bias_of(self, row: RowCoords) -> Any:
        if self.bias is None:
            return None
        return address_of(self.bias, self.span.batch, row.head, row.token, self.first_key)


def _read(record: Int32 | Int64, bias: Any) -> QueryNote:
    seen, (lse, delta) = Interval(*load(record, Int32, 2)), load(record + 8, Float32, 2)
    return QueryNote(seen, lse, delta, bias)


def _words(address: Int64) -> list[Int32]:
    return [Int32(address), Int32(address >> 32)]
