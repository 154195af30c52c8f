"""The host function that `ServingPlan.forward` calls."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cutlass import Int32, cute

from ..attention import symbolic
from ..attention.inputs import Inputs, batched
from ..attention.mask import Mask
from ..attention.modifiers import Modifiers
from ..primitives.memory import address_of
from ..primitives.scalar import select
from ..primitives.symbolic import current_stream, scratch_bytes, vector
from . import append, attend, merge, planner
from .call import Cache, Requests, Results
from .plan import ServingVariant
from .warm import Warmer


@cute.jit
def _repeat(count: Int32, body: Callable[[Int32], None]) -> None:
    for number in range(count):
        body(number)


def serving_program(variant: ServingVariant) -> tuple[Any, tuple[Any, ...]]:
    """The function and symbolic arguments for it. In its `Inputs`, k and v are the caches."""
    features, overlaps = variant.features, variant.overlaps_launches

    @cute.jit
    def serve(*arguments: Any) -> None:
        inputs, rest = Inputs.split(arguments)
        score, modifiers, rest = Modifiers.split(inputs, features, rest)
        cache_seqlens, page_table, k, v, new_tokens, out, lse, table, partials = rest[:9]
        capacity, blocks, resident_blocks, most_splits, rounds, round_rows = rest[9:15]
        deterministic, stream = rest[15:]
        new = (batched(k, 4), batched(v, 4))
        count, (_, tokens, heads, _) = cache_seqlens.shape[0], inputs.q.shape
        requests = Requests(address_of(table), count, tokens, features.packed)
        cache = Cache(inputs.k, inputs.v, page_table, capacity)
        targets = (batched(out, 4), batched(lse, 3), address_of(partials))
        planning = planner.Planner(
            requests,
            cache_seqlens,
            inputs.cu_seqlens_q,
            select(new_tokens > 0, new[0].shape[1], 0),
            capacity,
            inputs.window_left,
            *(heads, inputs.k.shape[2]),
            *(resident_blocks, most_splits, deterministic, variant.keys),
        )
        scores = (Mask.of(inputs), score, modifiers, inputs.group)

        planner.launch(planning, overlaps, stream)
        if new_tokens > 0:
            append.launch(requests, cache, new, new_tokens, overlaps, stream)

        def launch_round(number: Int32) -> None:
            results = Results(*targets, number * round_rows, round_rows)
            attention = attend.Attention(inputs.q, inputs.sinks, cache, requests, results, *scores)
            attend.launch(variant, attention, Warmer.of(cache, planning), blocks, stream)
            merge.launch(requests, results, overlaps, stream)

        _repeat(rounds, launch_round)

    q, k, v, cu_seqlens_q, _, *options = symbolic.call(features)
    caches = symbolic.call(replace(features, packed=False))[1:3]
    return serve, (
        *(q, *caches, cu_seqlens_q, None, *options),
        *symbolic.modifiers(features, cache=True),
        *(vector(Int32), symbolic.page_table() if variant.paged else None, k, v, Int32(0)),
        *(symbolic.rows(features, features.head_dim_v), symbolic.lse(features)),
        *(scratch_bytes(), scratch_bytes()),
        *(Int32(0) for _ in range(7)),
        current_stream(),
    )
