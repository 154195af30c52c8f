"""The forward, as far as it does not depend on how a kernel loads and multiplies.

It takes the items of the split-KV kernel: 64 rows, with the heads of a KV group innermost, over
one split of the keys. With `key_indices`, an item's rows belong to one token.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from ..attention.forward_pass import QueryFragment
from ..attention.mask import Interval
from ..attention.scheduler import draw
from ..attention.softmax import OnlineSoftmax
from ..decode.attend import DecodePass, SplitWork
from ..decode.split_kv import ROWS
from ..primitives.fragment import FRAGMENT_ROWS
from ..primitives.scalar import INT_MAX, ceil_div, divide, larger, select, smaller
from ..primitives.sequence_table import SequenceTable
from .columns import ColumnShare
from .key_rows import KeyRows


class WideWork(NamedTuple):
    item: SplitWork
    keys: KeyRows
    steps: Int32


class Claim(NamedTuple):
    number: Int32
    steps: Int32  # negative if no item is left


class Targets(NamedTuple):
    """Where this thread's two rows go: to `out`, or to a split's partial results."""

    rows: list[Int64]  # 0 for one that does not exist
    is_split: Boolean


@dataclass(frozen=True)
class WideForwardPass:
    attention: DecodePass
    tile_keys: Constexpr[int]

    @cute.jit
    def claim(self, last: Int32) -> Claim:
        """A persistent block's item after `last`, or its first after -1. A warp calls this."""
        attention, blocks = self.attention, cute.arch.grid_dim()[0]
        number, end, _ = attention.items_of_block()
        if last >= 0:
            number = last + blocks
            if attention.outputs.round_rows == 0:  # nothing would reset the counter between rounds
                number = blocks + draw(attention.requests.table + SequenceTable.COUNTER)
        steps = Int32(-1)
        if number < end:
            steps = self.describe(number, Int32(0)).steps
        return Claim(number, steps)

    def describe(self, number: Int32, fragment: Int32) -> WideWork:
        """An item, for a warp that has one of its four fragments. The whole warp calls this."""
        if self.attention.lists is None:
            item = self.attention.describe_tile(number, self.tile_keys, by_head=True)
            keys = self._keys_of(item)
        else:
            item, keys = self._describe_chosen(number)
        steps = ceil_div(larger(item.keys.hi - item.keys.lo, 0), self.tile_keys)
        item = item._replace(first_row=item.first_row + FRAGMENT_ROWS * fragment)
        return WideWork(item, keys, cute.arch.make_warp_uniform(steps))

    def query_row(self, work: WideWork, within_fragment: Int32) -> Int64:
        attention, item = self.attention, work.item
        return attention.row_of(attention.q, item, attention.place_of_row(item, within_fragment))

    def at_step(
        self, work: WideWork, rows: QueryFragment, step: Int32
    ) -> tuple[QueryFragment, Int32]:
        """The fragment with the step's mask, and the step's first key."""
        if self.attention.lists is None:
            return rows, work.keys.run.lo + step * self.tile_keys
        bits = work.keys.existing(step * self.tile_keys, self.tile_keys)
        return replace(rows, bits=bits, common=Interval(Int32(0), Int32(INT_MAX))), Int32(0)

    def targets(self, work: WideWork) -> Targets:
        attention, item, rows = self.attention, work.item, []
        is_split = item.request.splits != 1
        for place in (attention.place(item, half) for half in range(2)):
            result = attention.row_of(attention.outputs.out, item, place)
            partial = attention.outputs.partial(item.request, place.token, place.head, item.split)
            rows.append(select(place.exists, select(is_split, partial, result), 0))
        return Targets(rows, is_split)

    @cute.jit
    def store_out(self, targets: Targets, share: ColumnShare, output: cute.Tensor) -> None:
        """`output` is normalised."""
        out = self.attention.outputs.out
        if targets.is_split:
            share.store_floats(output, targets.rows, out.shape[3])
        else:
            share.store(output, targets.rows, out.shape[3], out.element_type)

    @cute.jit
    def store_lse(self, work: WideWork, softmax: OnlineSoftmax, lses: list[Float32]) -> None:
        attention, item = self.attention, work.item
        if item.request.splits == 1:
            attention.store_lse(item, [attention.place(item, 0), attention.place(item, 1)], lses)
        else:
            self._store_sums(work, softmax)

    def _describe_chosen(self, item_number: Int32) -> tuple[SplitWork, KeyRows]:
        attention = self.attention
        number, request, queries, kv_head, split, rank = attention.locate(item_number)
        token, part = divide(rank, ceil_div(attention.group, ROWS))
        each = ceil_div(request.steps, request.splits) * self.tile_keys
        run = Interval(split * each, smaller((split + 1) * each, Int32(attention.lists.length)))
        # For this item, the request's rows end with those of its token.
        own, first = request._replace(tokens=token + 1), token * attention.group + part * ROWS
        item = SplitWork(number, own, queries, kv_head, split, first, run, Boolean(False))
        seen = attention.mask.keys_of(token, queries, request.keys)
        keys = self._keys_of(item).chosen(attention.lists, Int64(request.first_token + token), seen)
        return item, keys

    def _keys_of(self, item: SplitWork) -> KeyRows:
        span = self.attention.requests.keys(item.number, item.request)
        return KeyRows(self.attention.cache, span, item.kv_head, item.keys)

    def _store_sums(self, work: WideWork, softmax: OnlineSoftmax) -> None:
        for half, row in enumerate(self.targets(work).rows):
            self.attention.outputs.store_sums(row, row != 0, half, softmax)
