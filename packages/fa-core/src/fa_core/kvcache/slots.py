"""Which rows and which slots of the cache belong to each sequence."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fa_core import sequences
from fa_core.backend import CacheCall, Call


class Request(NamedTuple):
    """One sequence of a call."""

    entry: int  # in the batch
    rows: int | slice  # selects its part of `q`, `k`, `v`, `key_range` and `out`
    length: int  # as given, so perhaps wrong
    appended: int


class Slots(NamedTuple):
    pages: Tensor
    rows: Tensor
    exist: Tensor


def capacity(call: CacheCall) -> int:
    """The most keys that a sequence can have."""
    pages_per_sequence = 1 if call.page_table is None else call.page_table.shape[1]
    return pages_per_sequence * call.k_cache.shape[1]


def requests(call: CacheCall) -> Iterator[Request]:
    """This waits for the device."""
    lengths = call.cache_seqlens.tolist()
    if call.cu_seqlens_q is None:
        for entry, length in enumerate(lengths):
            yield Request(entry, entry, length, 0 if call.k is None else call.k.shape[1])
        return
    bounds = sequences.boundaries(call.cu_seqlens_q, call.q.shape[0]).tolist()
    for entry, (start, stop) in enumerate(pairwise(bounds)):
        appended = 0 if call.k is None else stop - start
        yield Request(entry, slice(start, stop), lengths[entry], appended)


def locate(call: CacheCall, entry: int, start: int, stop: int) -> Slots:
    """Where a sequence's keys `[start, stop)` are. A dense cache has one page for each sequence."""
    page_count, page_size = call.k_cache.shape[:2]
    keys = torch.arange(start, stop, device=call.q.device)
    if call.page_table is None:
        pages = torch.full_like(keys, entry)
    else:
        pages = call.page_table[entry, keys // page_size].long()
    return Slots(pages, keys % page_size, (pages >= 0) & (pages < page_count))


def plain_call(call: CacheCall, q: Tensor, k: Tensor, v: Tensor) -> Call:
    """The call's options, on other tensors."""
    scores = (call.sinks, call.scale, call.softcap, call.window_left, call.window_right)
    return Call(q, k, v, call.cu_seqlens_q, None, call.key_range, *scores, call.modifiers)
