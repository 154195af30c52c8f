"""The host function that launches the planner, the append and the split-KV kernels."""

from collections.abc import Callable, Iterator
from typing import Any

from cutlass import Int32, cute

from ..attention.kv_cache import KvCache
from ..attention.mask import IntervalMask
from ..primitives.symbolic import current_stream, scalars, take
from . import append, attend, merge, split_planner
from .append import SourceRows
from .arguments import Addresses, NewRows, RotaryTables, Routing, RowStrides, SplitLimits
from .call import DecodeOutputs
from .plan import KvCacheVariant
from .prefetch import L2Prefetcher
from .shared_arguments import SharedArguments


@cute.jit
def _repeat(count: Int32, body: Callable[[Int32], None]) -> None:
    for number in range(count):
        body(number)


def kv_cache_program(variant: KvCacheVariant) -> tuple[Any, tuple[Any, ...]]:
    """The function and symbolic arguments for it."""
    features, overlaps = variant.features, variant.overlaps_launches

    @cute.jit
    def launch_all(*arguments: Any) -> None:
        shared, rest = SharedArguments.split(features, arguments)
        inputs, addresses, partials = (
            shared.inputs,
            take(Addresses, rest),
            shared.table + next(rest),
        )
        limits, routing, new = (
            _take_int32(SplitLimits, rest),
            _take_int32(Routing, rest),
            _take_int32(NewRows, rest),
        )
        k = SourceRows(addresses.new_k, take(RowStrides, rest))
        v = SourceRows(addresses.new_v, take(RowStrides, rest))
        rotary = take(RotaryTables, rest)
        given_q, stream = SourceRows(rotary.q, take(RowStrides, rest)), next(rest)

        requests, cache = shared.requests(limits.requests), KvCache.of(inputs)
        planner = split_planner.SplitPlanner(
            *(requests, limits, routing, addresses.lengths, *inputs.cu_seqlens, new.seq),
            *(inputs.window_left, inputs.q.shape[2], inputs.k.shape[2], variant.keys),
        )
        appending = append.Append(
            requests, cache, new, k, v, shared.scales, rotary, given_q, inputs.q
        )
        scores = (
            IntervalMask.of(inputs),
            shared.score,
            shared.modifiers,
            shared.scales,
            inputs.group,
        )

        split_planner.launch(planner, overlaps, stream)
        if new.tokens > 0:
            append.launch(appending, overlaps, stream)

        def launch_round(number: Int32) -> None:
            rows = limits.round_rows
            outputs = DecodeOutputs(shared.out, shared.lse, partials, number * rows, rows)
            attention = attend.DecodePass(inputs.q, inputs.sinks, cache, requests, outputs, *scores)
            attend.launch(
                variant, attention, L2Prefetcher.of(cache, planner), limits.blocks, stream
            )
            # Where prefills may be split, one merge follows them.
            has_work = (
                limits.max_splits > 1
            ) | features.packed  # packed tokens may be no request's
            merge.launch_if(
                has_work & (routing.max_splits <= 1), requests, outputs, overlaps, stream
            )

        _repeat(limits.rounds, launch_round)

    numbers = (*Addresses(), 0, *SplitLimits(), *Routing(), *NewRows(), *RowStrides() * 2)
    numbers += (*RotaryTables(), *RowStrides())
    return launch_all, (*SharedArguments.declared(features), *scalars(numbers), current_stream())


def _take_int32(kind: Any, arguments: Iterator[Any]) -> Any:
    return kind(*map(Int32, take(kind, arguments)))
