"""Runs a backend's forward kernel on the requests that the planner has routed to it."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from ..attention.features import PAGE_BOX_ROWS, PAGED
from ..attention.forward_pass import ForwardPass, ForwardWork, QueryFragment
from ..attention.forward_program import ForwardLaunch, forward_program
from ..attention.mask import Interval, IntervalMask
from ..attention.scheduler import TileScheduler, draw
from ..attention.variants import TiledVariant
from ..primitives import fragment
from ..primitives.scalar import Divisor, ceil_div, divide, larger, select, smaller
from ..primitives.sequence_table import SequenceTable
from ..primitives.sequences import KEYS, QUERIES, Sequence, Sequences, search
from ..primitives.symbolic import current_stream
from . import merge
from .call import DecodeOutputs, RequestRow, Requests
from .shared_arguments import SharedArguments
from .split_kv import PREFILL_MAX_WAVES


@dataclass(frozen=True)
class RoutedSequences(Sequences):
    """The table of requests, read as that of a packed call. Only queries have tiles.

    Those of all prefills come before those of the decodes that join them.
    """

    requests: Requests
    most_split_tiles: Int32  # for one KV head

    def most_tiles(self, side: int) -> Int32:
        return super().most_tiles(side) + self.most_split_tiles

    def total_tiles(self, side: int) -> Int32:
        return self.prefill_tiles() + self.requests.read(self.count).first_joined_tile

    def prefill_tiles(self) -> Int32:
        return self.requests.read(self.count).first_tile

    def splits_of(self, sequence: Sequence) -> Int32:
        return self.requests.read(sequence.number).splits

    def holding(self, side: int, tile: Int32) -> Sequence:
        requests, zero, prefills = self.requests, Int32(0), self.prefill_tiles()

        def first_tile(request: RequestRow) -> Int32:
            joined = prefills + request.first_joined_tile
            return select(tile < prefills, request.first_tile, joined)

        number = search(self.count, lambda number: first_tile(requests.read(number)), tile)
        request = requests.read(number)
        spans = requests.queries(number, request), requests.keys(number, request)
        return Sequence(number, *spans, (first_tile(request), zero), zero)


@dataclass(frozen=True)
class MixingScheduler(TileScheduler):
    """Prefills and decodes have a counter each. Some blocks take decodes while the rest compute."""

    sequences: RoutedSequences
    decoding_share: Any = None  # in percent of the blocks

    @cute.jit
    def claim(self, earlier: Int32) -> Int32:
        turn = divide(cute.arch.block_idx()[0] * self.decoding_share, 100)[1]
        kind = Int32((turn < self.decoding_share) & (self._first_decode() < self.size()))
        number = self._claim_of_kind(kind)
        if number >= self.size():
            number = self._claim_of_kind(1 - kind)
        return number

    def _claim_of_kind(self, is_decode: Int32) -> Int32:
        number = draw(self.sequences.table + SequenceTable.COUNTER + Int64(4 * is_decode))
        first_decode = self._first_decode()
        prefill = select(number < first_decode, number, self.size())
        return select(is_decode != 0, first_decode + number, prefill)

    def _first_decode(self) -> Int32:
        return self.sequences.prefill_tiles() * self.heads


@dataclass(frozen=True)
class PrefillPass(ForwardPass):
    """A tile takes one split of its keys. If there are several, it leaves partial results."""

    requests: Any = None
    outputs: Any = None

    def describe(self, number: Int32) -> ForwardWork:
        whole, keys = super().describe(number), self.scheduler.sequences.tile_rows[KEYS]
        splits = self.requests.read(whole.keys.batch).splits
        kv_head, split = divide(whole.kv_head, splits)
        first, end = (divide(whole.steps * (split + i), splits)[0] for i in range(2))
        # An empty split takes one step past the keys that the tile sees.
        first_key = whole.first_key + keys * select(first < end, first, whole.steps)
        steps = larger(end - first, 1)
        return whole._replace(steps=steps, first_key=first_key, kv_head=kv_head, split=split)

    @cute.jit
    def store_out(
        self, work: ForwardWork, rows: QueryFragment, output: cute.Tensor, factors: Any
    ) -> None:
        """The merge also overwrites the lse of a split."""
        request = self.requests.read(work.keys.batch)
        fragment.scale_rows(output, factors)
        if request.splits == 1:
            self._store_rows(work, rows, output)
        else:
            self._store_partial(work, request, rows, output)

    def _store_partial(
        self, work: ForwardWork, request: RequestRow, rows: QueryFragment, output: cute.Tensor
    ) -> None:
        for half in range(2):
            token = rows.first + fragment.own_row(half)
            row = self.outputs.partial(request, token, rows.head, work.split)
            self.outputs.store_partial(row, token < work.queries.length, half, output, rows.softmax)

    def _keys_reached(self, work: ForwardWork, rows: Interval, most_rows: int) -> Interval:
        lo, hi = super()._keys_reached(work, rows, most_rows)
        end = work.first_key + work.steps * self.scheduler.sequences.tile_rows[KEYS]
        return Interval(larger(lo, work.first_key), smaller(hi, end))


def forward_or_prefill_program(
    variant: TiledVariant, launch: ForwardLaunch, *, persistent: bool = True
) -> tuple[Any, tuple[Any, ...]]:
    """As `forward_program`. With a source of K and V, the function is for `KvCachePlan` to call."""
    features = variant.features
    if not features.kv_source:
        return forward_program(variant, launch, persistent=persistent)

    @cute.jit
    def prefill(*arguments: Any) -> None:
        shared, rest = SharedArguments.split(features, arguments)
        table_size, count, max_splits, decoding_share, multiprocessors, stream = rest
        inputs, requests, zero = shared.inputs, shared.requests(count), Int32(0)
        outputs = DecodeOutputs(shared.out, shared.lse, shared.table + table_size, zero, zero)
        rows = (inputs.q.shape[0] * inputs.q.shape[1], zero)
        tiles = (Int32(inputs.group), (variant.rows, variant.keys))
        room = select(max_splits > 1, PREFILL_MAX_WAVES * multiprocessors, 0)
        split_tiles = ceil_div(room, inputs.k.shape[2])
        sequences = RoutedSequences(shared.table, count, rows, *tiles, True, requests, split_tiles)
        order = TileScheduler.of(inputs, sequences, QUERIES, inputs.k.shape[2], multiprocessors)
        if cutlass.const_expr(features.packed):
            order = MixingScheduler(**vars(order), decoding_share=decoding_share)
        forward = PrefillPass(
            *(shared.out, shared.lse, inputs.sinks),
            order,
            Divisor.of(sequences.heads_in_tile),
            IntervalMask.of(inputs),
            *(shared.score, shared.modifiers, shared.scales),
            key_multiple=key_multiple,
            requests=requests,
            outputs=outputs,
        )
        launch(variant, inputs, forward, multiprocessors, stream)
        merge.launch_if(max_splits > 1, requests, outputs, False, stream)

    key_multiple = PAGE_BOX_ROWS if features.kv_source == PAGED else 1
    numbers = (Int64(0), *(Int32(0) for _ in range(4)))
    return prefill, (*SharedArguments.declared(features), *numbers, current_stream())
