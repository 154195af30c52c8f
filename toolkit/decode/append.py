"""A block copies one new token's keys and values to its slot of the cache."""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from ..primitives.memory import address_of, load, store
from ..primitives.scalar import divide, thread_index
from .call import CacheSlot, KvCache, Requests, follow_previous_kernel

_THREADS = 128


def launch(
    requests: Requests,
    cache: KvCache,
    new: tuple[cute.Tensor, cute.Tensor],
    tokens: Int32,
    overlaps_launches: bool,
    stream: Any,
) -> None:
    _append_kernel(requests, cache, *new, overlaps_launches).launch(
        grid=tokens, block=_THREADS, use_pdl=overlaps_launches, stream=stream
    )


@cute.kernel
def _append_kernel(
    requests: Requests,
    cache: KvCache,
    k: cute.Tensor,
    v: cute.Tensor,
    overlaps_launches: Constexpr[bool],
) -> None:
    follow_previous_kernel(overlaps_launches)
    batch, token = divide(cute.arch.block_idx()[0], k.shape[1])
    number = requests.holding_token(token) if cutlass.const_expr(requests.packed) else batch
    request = requests.read(number)
    index = token - requests.queries(number, request).start
    if (index >= 0) & (index < request.keys - request.old_keys):
        slot = cache.slot(number, request.old_keys + index)
        if cache.has(slot):
            _copy_heads(k, batch, token, cache.k, slot)
            _copy_heads(v, batch, token, cache.v, slot)


@cute.jit
def _copy_heads(
    source: cute.Tensor, batch: Int32, token: Int32, target: cute.Tensor, slot: CacheSlot
) -> None:
    chunks = source.shape[3] // 8
    for piece in cutlass.range(thread_index(), source.shape[2] * chunks, _THREADS, unroll=1):
        head, chunk = divide(piece, chunks)
        words = load(address_of(source, batch, token, head) + Int64(16 * chunk), Int32, 4)
        store(address_of(target, slot.page, slot.row, head) + Int64(16 * chunk), words)
