"""The host function that launches the planner, the append and the split-KV kernels."""

from collections.abc import Callable, Iterator
from typing import Any

from cutlass import Int32, cute

from ..attention.kv_cache import KvCache
from ..attention.mask import IntervalMask
from ..primitives.symbolic import current_stream, scalars, take
from . import append, attend, merge, split_planner
from .append import SourceRows
from .arguments import Addresses, KeyLists, NewRows, RotaryTables, Routing, RowStrides, SplitLimits
from .call import DecodeOutputs
from .plan import KvCacheVariant
from .shared_arguments import SharedArguments


@cute.jit
def _repeat(count: Int32, body: Callable[[Int32], None]) -> None:
    for number in range(count):
        body(number)


def kv_cache_program(
    variant: KvCacheVariant, launch: Callable[..., None] = attend.launch
) -> tuple[Any, tuple[Any, ...]]:
    """The function and symbolic arguments for it.

    `launch` gets the variant, the pass, the planner and the stream.
    """
    features, overlaps = variant.features, variant.overlaps_launches

    @cute.jit
    def launch_all(*arguments: Any) -> None:
        shared, rest = SharedArguments.split(features, arguments)
        inputs, addresses = shared.inputs, take(Addresses, rest)
        lists, chosen_keys = _take_lists(features.key_indices, rest)
        partials = shared.table + next(rest)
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
            *(inputs.window_left, inputs.q.shape[2], inputs.k.shape[2], variant.keys, chosen_keys),
        )
        appending = append.Append(
            planner, cache, new, k, v, shared.scales, rotary, given_q, inputs.q
        )
        scores = (
            IntervalMask.of(inputs),
            shared.score,
            shared.modifiers,
            shared.scales,
            inputs.group,
            lists,
        )

        append.plan_and_launch(appending, overlaps, stream)

        def launch_round(number: Int32) -> None:
            rows = limits.round_rows
            outputs = DecodeOutputs(shared.out, shared.lse, partials, number * rows, rows)
            attention = attend.DecodePass(inputs.q, inputs.sinks, cache, requests, outputs, *scores)
            launch(variant, attention, planner, stream)
            # Where prefills may be split, one merge follows them.
            has_work = (
                limits.max_splits > 1
            ) | features.packed  # packed tokens may be no request's
            merge.launch_if(
                has_work & (routing.max_splits <= 1), requests, outputs, overlaps, stream
            )

        _repeat(limits.rounds, launch_round)

    numbers = (*Addresses(), *KeyLists() * features.key_indices)
    numbers += (0, *SplitLimits(), *Routing(), *NewRows(), *RowStrides() * 2)
    numbers += (*RotaryTables(), *RowStrides())
    return launch_all, (*SharedArguments.declared(features), *scalars(numbers), current_stream())


def _take_lists(are_given: bool, arguments: Iterator[Any]) -> tuple[Any, Any]:
    """Those and their length, or None for both."""
    if not are_given:
        return None, None
    lists = take(KeyLists, arguments)
    return lists, Int32(lists.length)


def _take_int32(kind: Any, arguments: Iterator[Any]) -> Any:
    return kind(*map(Int32, take(kind, arguments)))
