"""Which rows and which slots of the cache belong to each sequence."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fa_core.backend import sequences
from fa_core.backend.call import Call


class Request(NamedTuple):
    """One sequence of a call."""

    entry: int  # in the batch
    rows: int | slice  # selects its part of `q`, `new_k`, `new_v`, `key_range` and `out`
    length: int  # as given, so perhaps wrong
    appended: int


class Slots(NamedTuple):
    pages: Tensor
    rows: Tensor
    exist: Tensor


def requests(call: Call) -> Iterator[Request]:
    """This waits for the device."""
    assert call.cache_seqlens is not None
    lengths = call.cache_seqlens.tolist()
    if call.cu_seqlens_q is None:
        for entry, length in enumerate(lengths):
            yield Request(entry, entry, length, 0 if call.new_k is None else call.new_k.shape[1])
        return
    bounds = sequences.boundaries(call.cu_seqlens_q, call.q.shape[0]).tolist()
    for entry, (start, stop) in enumerate(pairwise(bounds)):
        appended = 0 if call.new_k is None else stop - start
        yield Request(entry, slice(start, stop), lengths[entry], appended)


def locate(call: Call, entry: int, start: int, stop: int) -> Slots:
    """Where a sequence's keys `[start, stop)` are. A dense cache has one page for each sequence."""
    page_count, page_size = call.k.shape[:2]
    keys = torch.arange(start, stop, device=call.q.device)
    if call.page_table is None:
        pages = torch.full_like(keys, entry)
    else:
        pages = call.page_table[entry, keys // page_size].long()
    return Slots(pages, keys % page_size, (pages >= 0) & (pages < page_count))
