"""The host function that `KvCachePlan.forward` calls."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cutlass import Int32, cute

from ..attention import symbolic
from ..attention.inputs import AttentionInputs, batched
from ..attention.mask import IntervalMask
from ..attention.modifiers import Modifiers
from ..primitives.memory import address_of
from ..primitives.scalar import select
from ..primitives.symbolic import current_stream, scratch_bytes, vector
from . import append, attend, merge, split_planner
from .call import DecodeOutputs, KvCache, Requests
from .plan import KvCacheVariant
from .prefetch import L2Prefetcher


@cute.jit
def _repeat(count: Int32, body: Callable[[Int32], None]) -> None:
    for number in range(count):
        body(number)


def kv_cache_program(variant: KvCacheVariant) -> tuple[Any, tuple[Any, ...]]:
    """The function and symbolic arguments for it. In its inputs, k and v are the caches."""
    features, overlaps = variant.features, variant.overlaps_launches

    @cute.jit
    def launch_all(*arguments: Any) -> None:
        inputs, rest = AttentionInputs.split(arguments)
        score, modifiers, rest = Modifiers.split(inputs, features, rest)
        cache_seqlens, page_table, k, v, new_tokens, out, lse, table, partials = rest[:9]
        capacity, blocks, resident_blocks, max_splits, rounds, round_rows = rest[9:15]
        deterministic, stream = rest[15:]
        new = (batched(k, 4), batched(v, 4))
        count, (_, tokens, heads, _) = cache_seqlens.shape[0], inputs.q.shape
        requests = Requests(address_of(table), count, tokens, features.packed)
        cache = KvCache(inputs.k, inputs.v, page_table, capacity)
        targets = (batched(out, 4), batched(lse, 3), address_of(partials))
        planner = split_planner.SplitPlanner(
            requests,
            cache_seqlens,
            inputs.cu_seqlens_q,
            select(new_tokens > 0, new[0].shape[1], 0),
            capacity,
            inputs.window_left,
            *(heads, inputs.k.shape[2]),
            *(resident_blocks, max_splits, deterministic, variant.keys),
        )
        scores = (IntervalMask.of(inputs), score, modifiers, inputs.group)

        split_planner.launch(planner, overlaps, stream)
        if new_tokens > 0:
            append.launch(requests, cache, new, new_tokens, overlaps, stream)

        def launch_round(number: Int32) -> None:
            outputs = DecodeOutputs(*targets, number * round_rows, round_rows)
            attention = attend.DecodePass(inputs.q, inputs.sinks, cache, requests, outputs, *scores)
            attend.launch(variant, attention, L2Prefetcher.of(cache, planner), blocks, stream)
            merge.launch(requests, outputs, overlaps, stream)

        _repeat(rounds, launch_round)

    q, k, v, cu_seqlens_q, _, *options = symbolic.call(features)
    caches = symbolic.call(replace(features, packed=False))[1:3]
    return launch_all, (
        *(q, *caches, cu_seqlens_q, None, *options),
        *symbolic.modifiers(features, cache=True),
        *(vector(Int32), symbolic.page_table() if variant.paged else None, k, v, Int32(0)),
        *(symbolic.rows(features, features.head_dim_v), symbolic.lse(features)),
        *(scratch_bytes(), scratch_bytes()),
        *(Int32(0) for _ in range(7)),
        current_stream(),
    )
