"""What the kernels of a call on a KV cache share: its tensors, and the table of its requests."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Constexpr, Int32, Int64, cute

from ..attention.softmax import OnlineSoftmax, sum_across_quad
from ..primitives import fragment
from ..primitives.memory import load, store_if
from ..primitives.scalar import divide, lane_index, larger
from ..primitives.sequences import Span, search
from .split_kv import Partials, RequestTable


class RequestRow(NamedTuple):
    """A row of the table. An item is one query tile of one KV head over one split of the keys."""

    first_token: Int32  # counted over the whole call, as the next two are
    first_item: Int32
    first_partial: Int32
    splits: Int32
    tokens: Int32
    old_keys: Int32
    keys: Int32  # after the append
    steps: Int32  # key tiles that its queries reach, as far as the window tells
    first_key: Int32  # its row, if the keys are packed
    first_tile: Int32  # of the forward kernel, counted over the call's prefills for one KV head
    first_joined_tile: Int32  # the same over the decodes that join them
    tiles: Int32  # over all splits. If any, that kernel serves the request, which has no items


@dataclass(frozen=True)
class Requests:
    table: Int64
    count: Int32
    seq: Int32  # the length of q: the tokens of each request, or of all if packed
    packed: Constexpr[bool]

    def read(self, number: Int32) -> RequestRow:
        row = self._row(number)
        words = [word for offset in (0, 16, 32) for word in load(row + offset, Int32, 4)]
        return RequestRow(*words)

    def write(self, number: Int32, request: RequestRow) -> None:
        for first in (0, 4, 8):
            store_if(number <= self.count, self._row(number) + 4 * first, request[first:][:4])

    def keys(self, number: Int32, request: RequestRow) -> Span:
        return Span(number, request.first_key, request.keys)

    def queries(self, number: Int32, request: RequestRow) -> Span:
        if self.packed:
            return Span(Int32(0), request.first_token, request.tokens)
        return Span(number, Int32(0), request.tokens)

    def holding_item(self, item: Int32) -> Int32:
        """A whole warp calls this, and the next two."""
        return search(self.count, lambda number: self.read(number).first_item, item)

    def items_before(self, partial_row: Int32) -> Int32:
        """Of the requests whose partial results start before this row, which is not 0."""
        last = search(self.count, lambda number: self.read(number).first_partial, partial_row - 1)
        return self.read(last + 1).first_item

    def holding_token(self, token: Int32) -> Int32:
        """For a token outside `cu_seqlens`, some row of the table that does not hold it."""
        if not self.packed:
            return divide(token, self.seq)[0]
        inside = larger(token, self.read(Int32(0)).first_token)
        return search(self.count + 1, lambda number: self.read(number).first_token, inside)

    def _row(self, number: Int32) -> Int64:
        return self.table + RequestTable.row(Int64(number))


@dataclass(frozen=True)
class DecodeOutputs:
    """If the partial results could outgrow their scratch memory, `attend` and `merge` alternate.

    A round serves the requests whose first partial row is among its own `round_rows`.
    """

    out: cute.Tensor
    lse: cute.Tensor
    partials: Int64
    first_row: Int32  # of this round
    round_rows: Int32  # 0 if there is only one round

    @property
    def layout(self) -> Partials:
        return Partials(self.out.shape[3])

    def partial(self, request: RequestRow, token: Int32, head: Int32, split: Int32 | int) -> Int64:
        row = (token * self.out.shape[2] + head) * request.splits + split
        row += request.first_partial - self.first_row
        return self.partials + self.layout.offset(Int64(row))

    def store_partial(
        self, row: Int64, exists: Boolean, half: int, output: cute.Tensor, softmax: OnlineSoftmax
    ) -> None:
        """One of this thread's two rows of a fragment, whose output is normalised."""
        own = row + Int64(4 * fragment.own_column())
        for i in fragment.row_elements(output, half)[::2]:
            store_if(exists, own + 4 * fragment.column(i), [output[i], output[i + 1]])
        self.store_sums(row, exists, half, softmax)

    def store_sums(self, row: Int64, exists: Boolean, half: int, softmax: OnlineSoftmax) -> None:
        sums = [softmax.row_max[half], sum_across_quad(softmax.row_sum[half])]
        store_if(exists & ((lane_index() & 3) == 0), row + self.layout.sums, sums)

    def is_in_round(self, request: RequestRow) -> Boolean:
        row = request.first_partial - self.first_row
        return (self.round_rows == 0) | ((row >= 0) & (row < self.round_rows))

    @cute.jit
    def items_of_round(self, requests: Requests, items: Int32) -> tuple[Int32, Int32]:
        """The first and the end. A whole warp calls this."""
        first = Int32(0)
        end = items
        if self.round_rows != 0:
            end = requests.items_before(self.first_row + self.round_rows)
            if self.first_row != 0:
                first = requests.items_before(self.first_row)
        return first, end
