"""Runs a backend's forward kernel on the requests that the planner has routed to it."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from ..attention.features import PAGE_BOX_ROWS, PAGED
from ..attention.forward_pass import ForwardLaunch, ForwardPass, forward_program
from ..attention.mask import IntervalMask
from ..attention.scheduler import TileScheduler
from ..attention.variants import TiledVariant
from ..primitives.sequences import QUERIES, Sequence, Sequences, search
from ..primitives.symbolic import current_stream
from .call import Requests
from .shared_arguments import SharedArguments


@dataclass(frozen=True)
class RoutedSequences(Sequences):
    """The table of requests, read as that of a packed call. Only queries have tiles."""

    requests: Requests

    def total_tiles(self, side: int) -> Int32:
        return self.requests.read(self.count).first_tile

    def holding(self, side: int, tile: Int32) -> Sequence:
        requests, zero = self.requests, Int32(0)
        number = search(self.count, lambda number: requests.read(number).first_tile, tile)
        request = requests.read(number)
        spans = requests.queries(number, request), requests.keys(number, request)
        return Sequence(number, *spans, (request.first_tile, zero), zero)


def forward_or_prefill_program(
    variant: TiledVariant, launch: ForwardLaunch, *, starts_early: bool = False
) -> tuple[Any, tuple[Any, ...]]:
    """As `forward_program`. With a source of K and V, the function is for `KvCachePlan` to call."""
    features = variant.features
    if not features.kv_source:
        return forward_program(variant, launch, starts_early=starts_early)

    @cute.jit
    def prefill(*arguments: Any) -> None:
        shared, rest = SharedArguments.split(features, arguments)
        inputs, (count, multiprocessors, stream) = shared.inputs, tuple(rest)
        rows = (inputs.q.shape[0] * inputs.q.shape[1], Int32(0))
        tiles = (Int32(inputs.group), (variant.rows, variant.keys))
        sequences = RoutedSequences(shared.table, count, rows, *tiles, True, shared.requests(count))
        forward = ForwardPass(
            *(shared.out, shared.lse, inputs.sinks),
            TileScheduler.of(inputs, sequences, QUERIES, inputs.k.shape[2], multiprocessors),
            IntervalMask.of(inputs),
            *(shared.score, shared.modifiers, shared.scales),
            key_multiple=key_multiple,
        )
        launch(variant, inputs, forward, multiprocessors, stream)

    key_multiple = PAGE_BOX_ROWS if features.kv_source == PAGED else 1
    return prefill, (*SharedArguments.declared(features), Int32(0), Int32(0), current_stream())
